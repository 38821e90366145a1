package io.redonce.judge;

import io.lettuce.core.resource.ClientResources;
import java.lang.reflect.Constructor;
import java.time.Duration;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.springframework.beans.BeanUtils;
import org.springframework.beans.factory.ObjectProvider;
import org.springframework.beans.factory.support.StaticListableBeanFactory;
import org.springframework.boot.SpringBootVersion;
import org.springframework.boot.context.properties.bind.Bindable;
import org.springframework.boot.context.properties.bind.Binder;
import org.springframework.boot.context.properties.bind.handler.IgnoreTopLevelConverterNotFoundBindHandler;
import org.springframework.core.env.Environment;
import org.springframework.data.redis.connection.RedisNode;
import org.springframework.data.redis.connection.lettuce.LettuceConnectionFactory;
import org.springframework.util.ReflectionUtils;

/**
 * Boot's own way from an environment to a started connection factory, which connects to nothing
 * until it is used. The classes are private to Boot, and Boot 4 renamed them, hence the reflection.
 */
final class Boot {
  private final ClientResources resources;
  private final Class<?> propertiesType;
  private final Constructor<?> details;
  private final Constructor<?> configuration;
  private final ObjectProvider<?> noBean =
      new StaticListableBeanFactory().getBeanProvider(Void.class);

  Boot(ClientResources resources) throws ClassNotFoundException {
    boolean three = SpringBootVersion.getVersion().startsWith("3.");
    String home =
        "org.springframework.boot."
            + (three ? "autoconfigure.data.redis." : "data.redis.autoconfigure.");
    String redis = three ? "Redis" : "DataRedis";
    this.resources = resources;
    propertiesType = Class.forName(home + redis + "Properties");
    details = constructor(home + "Properties" + redis + "ConnectionDetails");
    configuration = constructor(home + "LettuceConnectionConfiguration");
  }

  /** The settings under the names that {@code redonce check} has for them, or Boot's refusal. */
  Map<String, Object> settings(Environment environment) {
    Object properties = BeanUtils.instantiateClass(propertiesType);
    Binder.get(environment)
        .bind(
            "spring.data.redis",
            Bindable.ofInstance(properties),
            new IgnoreTopLevelConverterNotFoundBindHandler());
    LettuceConnectionFactory factory = factory(properties);
    try {
      factory.start();
      Map<String, Object> settings = server(factory, properties);
      boolean jedis = String.valueOf(get(properties, "getClientType")).equals("JEDIS");
      Object pool = get(get(properties, jedis ? "getJedis" : "getLettuce"), "getPool");
      settings.put("pool_timeout_ms", millis((Duration) get(pool, "getMaxWait")));
      settings.put("max_active", get(pool, "getMaxActive"));
      settings.put("max_idle", get(pool, "getMaxIdle"));
      settings.put("min_idle", get(pool, "getMinIdle"));
      settings.put("driver", jedis ? "jedis" : "lettuce");
      var client = factory.getClientConfiguration();
      var socket = client.getClientOptions().orElseThrow().getSocketOptions();
      // Where no key sets a timeout, this factory knows only Lettuce's default.
      if (!jedis || get(properties, "getTimeout") != null) {
        settings.put("command_timeout_ms", millis(client.getCommandTimeout()));
      }
      if (!jedis || get(properties, "getConnectTimeout") != null) {
        settings.put("connect_timeout_ms", millis(socket.getConnectTimeout()));
      }
      String[] active = environment.getActiveProfiles();
      settings.put(
          "profiles",
          String.join(",", active.length > 0 ? active : environment.getDefaultProfiles()));
      return settings;
    } finally {
      factory.destroy();
    }
  }

  private LettuceConnectionFactory factory(Object properties) {
    Object connection = BeanUtils.instantiateClass(details, properties, null);
    Object[] arguments = new Object[configuration.getParameterCount()];
    for (int at = 0; at < arguments.length; at++) {
      Class<?> type = configuration.getParameterTypes()[at];
      arguments[at] =
          type.isInstance(properties)
              ? properties
              : type.isInstance(connection) ? connection : noBean;
    }
    Object beans = BeanUtils.instantiateClass(configuration, arguments);
    return (LettuceConnectionFactory)
        get(beans, "redisConnectionFactory", noBean, noBean, resources);
  }

  private static Map<String, Object> server(LettuceConnectionFactory factory, Object properties) {
    Map<String, Object> settings = new HashMap<>();
    settings.put("tls", factory.isUseSsl());
    settings.put("password", factory.getPassword());
    if (!factory.isClusterAware()) {
      settings.put("database", factory.getDatabase());
    }
    if (factory.isRedisSentinelAware()) {
      settings.put("topology", "sentinel");
      settings.put("nodes", nodes(factory.getSentinelConfiguration().getSentinels()));
    } else if (factory.isClusterAware()) {
      settings.put("topology", "cluster");
      settings.put("nodes", nodes(factory.getClusterConfiguration().getClusterNodes()));
    } else if (ReflectionUtils.findMethod(properties.getClass(), "getMasterreplica") != null
        && get(properties, "getMasterreplica") != null) {
      settings.put("topology", "masterreplica");
      settings.put("nodes", get(get(properties, "getMasterreplica"), "getNodes"));
    } else {
      settings.put("topology", "standalone");
      settings.put("host", factory.getHostName());
      settings.put("port", factory.getPort());
    }
    return settings;
  }

  private static List<String> nodes(Collection<RedisNode> nodes) {
    return nodes.stream().map(node -> node.getHost() + ":" + node.getPort()).toList();
  }

  /** Rounded up, and null for a negative time, which is unlimited. */
  private static Long millis(Duration time) {
    return time.isNegative() ? null : time.plusNanos(999_999).toMillis();
  }

  private static Constructor<?> constructor(String name) throws ClassNotFoundException {
    return Class.forName(name).getDeclaredConstructors()[0];
  }

  private static Object get(Object target, String name, Object... arguments) {
    var method = ReflectionUtils.findMethod(target.getClass(), name, (Class<?>[]) null);
    if (method == null) {
      // An error, so that a fault of the judge is never taken for Boot's refusal.
      throw new NoSuchMethodError(target.getClass().getName() + "." + name);
    }
    ReflectionUtils.makeAccessible(method);
    return ReflectionUtils.invokeMethod(method, target, arguments);
  }
}
