package io.redonce.spring;

import java.lang.reflect.Method;
import org.springframework.beans.BeanWrapperImpl;
import org.springframework.beans.DirectFieldAccessor;
import org.springframework.data.redis.RedisConnectionFailureException;
import org.springframework.data.redis.connection.RedisConnection;
import org.springframework.data.redis.connection.jedis.JedisClientConfiguration;
import org.springframework.data.redis.connection.jedis.JedisConnectionFactory;
import org.springframework.util.ReflectionUtils;
import redis.clients.jedis.HostAndPort;
import redis.clients.jedis.Jedis;
import redis.clients.jedis.JedisClientConfig;
import redis.clients.jedis.util.Pool;

/** Jedis through a proxy. To Jedis that is one plain server, and so it never resends. */
class ReroutedJedisFactory extends JedisConnectionFactory implements Rerouted {
  /** In later versions of Spring Data Redis, such a client holds the pool. */
  private static final Method CLIENT =
      ReflectionUtils.findMethod(JedisConnectionFactory.class, "getRequiredRedisClient");

  private final Lines lines;
  private final Lines cacheLines;
  private volatile Pool<?> ownPool;

  ReroutedJedisFactory(Hop hop, JedisClientConfiguration configuration) {
    super(hop.proxy(), configuration);
    lines = new Lines(this::openLine, hop.timeout());
    cacheLines = new Lines(this::openLine, hop.timeout());
  }

  @Override
  public Lines lines() {
    return lines;
  }

  @Override
  public Lines cacheLines() {
    return cacheLines;
  }

  /** Jedis learns that a connection is dead only from a command, whose outcome is then unknown. */
  @Override
  public void closeIdle() {
    lines.closeIdle();
    cacheLines.closeIdle();
    if (isRunning() && getUsePool()) {
      pool().clear();
    }
  }

  @Override
  public void stop() {
    closeIdle();
    super.stop();
  }

  @Override
  public RedisConnection getConnection() {
    try {
      return JedisOutcomes.around(super.getConnection(), this::closeIdle);
    } catch (RedisConnectionFailureException failure) {
      return JedisOutcomes.unreachable(failure);
    }
  }

  @Override
  protected Pool<Jedis> createRedisPool() {
    Pool<Jedis> pool = super.createRedisPool();
    ownPool = pool;
    return pool;
  }

  private Pool<?> pool() {
    if (ownPool != null) {
      return ownPool;
    }
    ReflectionUtils.makeAccessible(CLIENT);
    Object client = ReflectionUtils.invokeMethod(CLIENT, this);
    return (Pool<?>) new BeanWrapperImpl(client).getPropertyValue("pool");
  }

  private Line openLine() {
    var config = (JedisClientConfig) new DirectFieldAccessor(this).getPropertyValue("clientConfig");
    Jedis jedis = new Jedis(new HostAndPort(getHostName(), getPort()), config);
    jedis.connect();
    return new JedisLine(jedis);
  }
}
