package io.redonce.spring.cache;

import io.redonce.spring.route.Rerouted;
import io.redonce.spring.route.Route;
import io.redonce.spring.route.Routes;
import java.lang.reflect.Modifier;
import java.util.Collections;
import java.util.Comparator;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import org.springframework.beans.DirectFieldAccessor;
import org.springframework.beans.factory.BeanFactory;
import org.springframework.cache.Cache;
import org.springframework.data.redis.cache.RedisCache;
import org.springframework.data.redis.cache.RedisCacheWriter;
import org.springframework.util.ClassUtils;
import org.springframework.util.ConcurrentReferenceHashMap;
import org.springframework.util.ConcurrentReferenceHashMap.ReferenceType;
import org.springframework.util.ReflectionUtils;

/** Knows which of the application's caches lead through a proxy, and gives those their leases. */
final class Caches {
  private final CacheProperties properties;
  private final Ttls ttls;
  private final BeanFactory beans;
  private final Map<Route, Leases> leases = new ConcurrentHashMap<>();

  /** Caches whose writer has been looked at. */
  private final Set<Cache> seen =
      Collections.newSetFromMap(new ConcurrentReferenceHashMap<>(16, ReferenceType.WEAK));

  /** These two are null without Redisson. */
  private final Class<?> redissonMap = optionalClass("org.redisson.api.RMap");

  private final Class<?> redissonClient = optionalClass("org.redisson.api.RedissonClient");

  private volatile Leases redissonLeases;

  Caches(CacheProperties properties, Ttls ttls, BeanFactory beans) {
    this.properties = properties;
    this.ttls = ttls;
    this.beans = beans;
  }

  private static Class<?> optionalClass(String name) {
    ClassLoader loader = Caches.class.getClassLoader();
    return ClassUtils.isPresent(name, loader) ? ClassUtils.resolveClassName(name, loader) : null;
  }

  Leases leases(Route route) {
    return leases.computeIfAbsent(route, it -> new Leases(it, properties));
  }

  /**
   * Puts a {@link LeasingWriter} in each field of a manager or a cache that holds a writer. Most
   * applications build their own manager, which no customizer reaches, and a subclass may keep the
   * writer in a field of its own.
   *
   * @return why that can't be done, if so
   */
  Optional<String> adopt(Object holder) {
    String[] obstacle = {null};
    ReflectionUtils.doWithFields(
        holder.getClass(),
        field -> {
          ReflectionUtils.makeAccessible(field);
          var writer = (RedisCacheWriter) field.get(holder);
          if (writer == null || LeasingWriter.standsAround(writer)) {
            return;
          } else if (writer.getClass().getPackage() != RedisCacheWriter.class.getPackage()) {
            obstacle[0] = "it has a RedisCacheWriter of its own";
          } else if (new DirectFieldAccessor(writer).getPropertyValue("connectionFactory")
              instanceof Rerouted factory) {
            field.set(holder, LeasingWriter.around(writer, leases(factory.route()), ttls));
          } else {
            obstacle[0] = "its connection factory does not go through redonce";
          }
        },
        field ->
            field.getType() == RedisCacheWriter.class && !Modifier.isStatic(field.getModifiers()));
    return Optional.ofNullable(obstacle[0]);
  }

  /** Whether {@code cache} is Spring's for Redis, or stands around one, and has leases. */
  boolean isLeasing(Cache cache) {
    Cache target = CacheView.target(cache);
    if (LeasingWriter.standsAround(nativeCache(target))) {
      return true;
    } else if (target instanceof RedisCache && !seen.contains(target)) {
      // Its manager is no bean, or made it before it became one.
      adopt(target);
      seen.add(target);
    }
    return LeasingWriter.standsAround(nativeCache(target));
  }

  /**
   * What an annotation is to use in place of {@code cache}.
   *
   * @param call null unless the annotation is a {@code @Cacheable}
   */
  Cache view(Cache cache, CachedCall call) {
    if (isLeasing(cache)) {
      return call == null ? new CacheView(cache) : new StringEntry(cache, call);
    } else if (redissonMap != null && redissonMap.isInstance(nativeCache(cache)) && hasRedisson()) {
      return call == null ? new CacheView(cache) : new FieldEntry(cache, call, redissonLeases);
    }
    return cache;
  }

  private static Object nativeCache(Cache cache) {
    try {
      return cache.getNativeCache();
    } catch (UnsupportedOperationException none) {
      return null;
    }
  }

  /**
   * Whether a Redisson client goes through a proxy. Its caches' leases need not be on their own
   * server, so long as every instance takes the same.
   */
  boolean hasRedisson() {
    if (redissonLeases == null && redissonClient != null) {
      beans.getBean(Routes.class).all().stream()
          .filter(it -> beans.containsBean(it.name()))
          .filter(it -> beans.isTypeMatch(it.name(), redissonClient))
          .min(Comparator.comparing(Route::name))
          .ifPresent(route -> redissonLeases = leases(route));
    }
    return redissonLeases != null;
  }
}
