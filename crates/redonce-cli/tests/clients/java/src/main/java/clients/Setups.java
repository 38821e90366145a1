package clients;

import java.util.concurrent.TimeUnit;
import org.redisson.api.TransactionOptions;
import org.redisson.config.Config;
import redis.clients.jedis.DefaultJedisClientConfig;
import redis.clients.jedis.RedisClient;

/** Jedis and Redisson, set up as docs/proxy.md says. */
final class Setups {
  private Setups() {}

  static RedisClient jedis(int port) {
    return RedisClient.builder()
        .hostAndPort("127.0.0.1", port)
        .clientConfig(DefaultJedisClientConfig.builder().socketTimeoutMillis(5000).build())
        .build();
  }

  static Config redisson(int port) {
    Config config = new Config();
    config
        .useSingleServer()
        .setAddress("redis://127.0.0.1:" + port)
        .setTimeout(5000)
        .setRetryAttempts(0);
    return config;
  }

  static TransactionOptions redissonTransaction() {
    return TransactionOptions.defaults().responseTimeout(5, TimeUnit.SECONDS).retryAttempts(0);
  }
}
