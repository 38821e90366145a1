package io.redonce.spring;

import java.security.GeneralSecurityException;
import java.util.Collection;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import org.springframework.beans.factory.DisposableBean;
import org.springframework.beans.factory.config.DestructionAwareBeanPostProcessor;
import org.springframework.data.redis.connection.RedisConnectionFactory;

/**
 * Replaces each connection factory with one that goes through a proxy. Working on the bean, it
 * finds the same settings whether they come from properties, a service connection or code.
 */
final class Routes implements DestructionAwareBeanPostProcessor, DisposableBean {
  private static final String DRIVERS = "org.springframework.data.redis.connection.";

  private final Router router;
  private final Set<String> excluded;

  /** By the bean that each stands for. */
  private final Map<Object, Route> routes = new ConcurrentHashMap<>();

  Routes(Router router, Set<String> excluded) {
    this.router = router;
    this.excluded = excluded;
  }

  Collection<Route> all() {
    return routes.values();
  }

  @Override
  public Object postProcessBeforeInitialization(Object bean, String name) {
    if (!(bean instanceof RedisConnectionFactory)
        || bean instanceof Rerouted
        || excluded.contains(name)) {
      return bean;
    }
    try {
      return routes.computeIfAbsent(bean, it -> route(name, it)).factory();
    } catch (IllegalArgumentException obstacle) {
      throw new StartFailure(
          "The bean '" + name + "' can't go through redonce: " + obstacle.getMessage() + ".",
          "Change that, or set redonce.exclude=" + name + " to leave it direct and unprotected.",
          obstacle);
    }
  }

  private Route route(String name, Object bean) {
    // By name, since only one driver need be on the class path. A subclass can't be replaced.
    Origin origin =
        switch (bean.getClass().getName()) {
          case DRIVERS + "lettuce.LettuceConnectionFactory" -> new LettuceOrigin(bean);
          case DRIVERS + "jedis.JedisConnectionFactory" -> new JedisOrigin(bean);
          default ->
              throw new IllegalArgumentException(
                  "it is a " + bean.getClass().getName() + ", not Spring's for Lettuce or Jedis");
        };
    try {
      return router.route(name, origin);
    } catch (GeneralSecurityException failure) {
      throw new IllegalArgumentException(failure.getMessage(), failure);
    }
  }

  @Override
  public boolean requiresDestruction(Object bean) {
    return bean instanceof RedisConnectionFactory;
  }

  @Override
  public void postProcessBeforeDestruction(Object bean, String name) {
    Route route = routes.remove(bean);
    if (route != null) {
      route.close();
    }
  }

  /** Ends the proxies of beans that never came to be. */
  @Override
  public void destroy() {
    routes.keySet().forEach(bean -> postProcessBeforeDestruction(bean, ""));
  }
}
