package io.redonce.spring.jedis;

import io.redonce.spring.route.FactoryOrigin;
import io.redonce.spring.route.Hop;
import io.redonce.spring.route.Rerouted;
import io.redonce.spring.route.Route;
import io.redonce.spring.support.Overrides;
import java.time.Duration;
import java.util.Map;
import org.springframework.context.Lifecycle;
import org.springframework.data.redis.connection.RedisConfiguration;
import org.springframework.data.redis.connection.jedis.JedisConnectionFactory;

/** The application's {@link JedisConnectionFactory}. */
public final class JedisOrigin implements FactoryOrigin {
  private static final int DEFAULT_ATTEMPTS = 5;
  private static final String[] KEPT = {
    "convertPipelineAndTxResults", "phase", "autoStartup", "earlyStartup", "useUnifiedJedis"
  };

  private final JedisConnectionFactory factory;

  /** It takes an {@code Object}, so that its caller need not have the driver. */
  public JedisOrigin(Object bean) {
    factory = (JedisConnectionFactory) bean;
  }

  @Override
  public RedisConfiguration server() {
    if (factory.isRedisSentinelAware()) {
      return factory.getSentinelConfiguration();
    }
    return factory.isRedisClusterAware()
        ? factory.getClusterConfiguration()
        : factory.getStandaloneConfiguration();
  }

  @Override
  public boolean usesTls() {
    return factory.isUseSsl();
  }

  @Override
  public boolean readsFromReplicas() {
    return false;
  }

  @Override
  public Duration timeout() {
    Duration timeout = factory.getClientConfiguration().getReadTimeout();
    if (!factory.isRedisClusterAware()) {
      return timeout;
    }
    // On a cluster Jedis tries again, for as long as the timeouts of all its attempts.
    Integer attempts = factory.getClusterConfiguration().getMaxRedirects();
    return timeout.multipliedBy(attempts == null || attempts < 1 ? DEFAULT_ATTEMPTS : attempts);
  }

  @Override
  public String obstacle() {
    return null;
  }

  @Override
  public boolean prefersUnixSocket() {
    return true;
  }

  @Override
  public Rerouted reroute(Route route) {
    Hop hop = route.hop();
    // For Sentinel and Cluster, Jedis has a pool even if none was asked for.
    boolean pools = factory.getUsePool() || factory.isRedisClusterAware();
    Map<String, Object> changes =
        Map.of("isUseSsl", false, "getReadTimeout", hop.timeout(), "isUsePooling", pools);
    var rerouted =
        new ReroutedJedisFactory(
            route, Overrides.answering(factory.getClientConfiguration(), changes));
    Overrides.copy(factory, rerouted, KEPT);
    route.onProxyExit(rerouted::closeIdle);
    // Before Boot 3.2 it can only be destroyed, which Spring does in the end.
    if (Lifecycle.class.isInstance(factory)) {
      factory.stop();
    }
    return rerouted;
  }
}
