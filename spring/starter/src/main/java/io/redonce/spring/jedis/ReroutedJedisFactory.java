package io.redonce.spring.jedis;

import io.redonce.spring.child.ChildProxy;
import io.redonce.spring.route.Rerouted;
import io.redonce.spring.route.Route;
import java.lang.reflect.Method;
import java.net.UnixDomainSocketAddress;
import java.util.Optional;
import org.apache.commons.logging.Log;
import org.apache.commons.logging.LogFactory;
import org.apache.commons.pool2.impl.GenericObjectPool;
import org.springframework.beans.BeanWrapperImpl;
import org.springframework.beans.BeansException;
import org.springframework.beans.DirectFieldAccessor;
import org.springframework.data.redis.RedisConnectionFailureException;
import org.springframework.data.redis.connection.RedisConnection;
import org.springframework.data.redis.connection.jedis.JedisClientConfiguration;
import org.springframework.data.redis.connection.jedis.JedisConnectionFactory;
import org.springframework.util.ReflectionUtils;
import redis.clients.jedis.DefaultJedisSocketFactory;
import redis.clients.jedis.HostAndPort;
import redis.clients.jedis.Jedis;
import redis.clients.jedis.JedisClientConfig;
import redis.clients.jedis.JedisPool;
import redis.clients.jedis.util.Pool;

/** Jedis through a proxy. To Jedis that is one plain server, and so it never resends. */
class ReroutedJedisFactory extends JedisConnectionFactory implements Rerouted {
  private static final Log log = LogFactory.getLog(ReroutedJedisFactory.class);

  /** In later versions of Spring Data Redis, such a client holds the pool. */
  private static final Method CLIENT =
      ReflectionUtils.findMethod(JedisConnectionFactory.class, "getRequiredRedisClient");

  /** Null before Java 21. */
  private static final Method IS_VIRTUAL = ReflectionUtils.findMethod(Thread.class, "isVirtual");

  private final Route route;
  private volatile Pool<?> ownPool;
  private volatile boolean hasVirtualCallers;

  ReroutedJedisFactory(Route route, JedisClientConfiguration configuration) {
    super(route.hop().proxy(), configuration);
    this.route = route;
  }

  @Override
  public Route route() {
    return route;
  }

  /** Jedis learns that a connection is dead only from a command, whose outcome is then unknown. */
  void closeIdle() {
    Object pool = pool();
    if (pool instanceof GenericObjectPool<?> idle) {
      idle.clear();
    }
  }

  @Override
  public RedisConnection getConnection() {
    if (!hasVirtualCallers && isOnVirtualThread()) {
      // While one waits on our Unix socket, it may hold its carrier thread. On TCP it never does.
      hasVirtualCallers = true;
      closeIdle();
    }
    try {
      return JedisOutcomes.around(super.getConnection(), route, this::closeIdle);
    } catch (RedisConnectionFailureException failure) {
      return JedisOutcomes.unreachable(failure);
    }
  }

  private static boolean isOnVirtualThread() {
    return IS_VIRTUAL != null
        && (Boolean) ReflectionUtils.invokeMethod(IS_VIRTUAL, Thread.currentThread());
  }

  @Override
  protected Pool<Jedis> createRedisPool() {
    var settings =
        (JedisClientConfig) new DirectFieldAccessor(this).getPropertyValue("clientConfig");
    Pool<Jedis> pool = new JedisPool(getPoolConfig(), sockets(settings), settings);
    ownPool = pool;
    return pool;
  }

  @Override
  public void start() {
    super.start();
    try {
      if (ownPool == null && pool() instanceof GenericObjectPool<?> clients) {
        giveSockets(clients);
      }
    } catch (BeansException | IllegalArgumentException failure) {
      log.debug("This Jedis client takes no sockets of ours, and keeps TCP", failure);
    }
  }

  /** From Boot 4.1 on, Spring builds a client, which has no setting for its pool's sockets. */
  private void giveSockets(GenericObjectPool<?> pool) {
    Object builder =
        new DirectFieldAccessor(pool.getFactory()).getPropertyValue("connectionBuilder");
    var fields = new DirectFieldAccessor(builder);
    // The application's customizer may have given it sockets of its own.
    if (fields.getPropertyValue("socketFactory") instanceof DefaultJedisSocketFactory usual
        && usual.getClass() == DefaultJedisSocketFactory.class
        && usual.getHostAndPort().equals(tcpAddress())) {
      var settings = (JedisClientConfig) fields.getPropertyValue("clientConfig");
      fields.setPropertyValue("socketFactory", sockets(settings));
      pool.clear();
    }
  }

  private HopSockets sockets(JedisClientConfig settings) {
    return new HopSockets(this::unixAddress, tcpAddress(), settings);
  }

  private HostAndPort tcpAddress() {
    return new HostAndPort(getHostName(), getPort());
  }

  private Optional<UnixDomainSocketAddress> unixAddress() {
    return hasVirtualCallers ? Optional.empty() : route.child().flatMap(ChildProxy::unixAddress);
  }

  /** Null if there is none. */
  private Object pool() {
    Object pool = ownPool;
    if (pool != null) {
      // Jedis 3 has a pool inside its pool.
      return pool instanceof GenericObjectPool
          ? pool
          : new DirectFieldAccessor(pool).getPropertyValue("internalPool");
    } else if (CLIENT == null || !isRunning() || !getUsePool()) {
      return null;
    }
    ReflectionUtils.makeAccessible(CLIENT);
    try {
      Object client = ReflectionUtils.invokeMethod(CLIENT, this);
      return new BeanWrapperImpl(client).getPropertyValue("pool");
    } catch (BeansException none) {
      // The application's customizer has given the client its connections in another way.
      return null;
    }
  }
}
