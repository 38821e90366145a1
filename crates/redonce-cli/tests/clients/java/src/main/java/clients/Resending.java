package clients;

import io.lettuce.core.ClientOptions;
import io.lettuce.core.RedisClient;
import org.redisson.config.Config;

/** The set-ups that docs/proxy.md warns of, since they send a write again. */
final class Resending {
  private Resending() {}

  static RedisClient lettuceThatFilters(int port) {
    RedisClient client = RedisClient.create("redis://127.0.0.1:" + port + "?timeout=5s");
    client.setOptions(ClientOptions.builder().replayFilter(command -> true).build());
    return client;
  }

  static Config redisson(int port) {
    Config config = new Config();
    config.useSingleServer().setAddress("redis://127.0.0.1:" + port);
    return config;
  }
}
