package io.redonce.tests;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;
import static org.junit.jupiter.api.Assertions.assertTimeout;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.time.Duration;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.function.Supplier;
import org.junit.jupiter.api.Test;
import org.springframework.cache.Cache;
import org.springframework.cache.CacheManager;
import org.springframework.cache.annotation.Cacheable;
import org.springframework.cache.annotation.CachingConfigurer;
import org.springframework.cache.concurrent.ConcurrentMapCacheManager;
import org.springframework.cache.interceptor.CacheErrorHandler;
import org.springframework.cache.interceptor.KeyGenerator;
import org.springframework.cache.interceptor.SimpleCacheErrorHandler;
import org.springframework.cache.support.CompositeCacheManager;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Primary;
import org.springframework.data.redis.cache.BatchStrategies;
import org.springframework.data.redis.cache.RedisCache;
import org.springframework.data.redis.cache.RedisCacheConfiguration;
import org.springframework.data.redis.cache.RedisCacheManager;
import org.springframework.data.redis.cache.RedisCacheWriter;
import org.springframework.data.redis.connection.RedisConnectionFactory;
import org.springframework.data.redis.serializer.RedisSerializationContext.SerializationPair;
import org.springframework.data.redis.serializer.RedisSerializer;
import org.springframework.test.util.ReflectionTestUtils;
import org.springframework.util.ClassUtils;

/** Cache managers as applications build them, and the settings for one cache. */
class CacheManagersTest extends WithRedis {
  private static final ThreadLocal<String> TENANT = ThreadLocal.withInitial(() -> "acme");

  private static RedisCacheConfiguration text() {
    return RedisCacheConfiguration.defaultCacheConfig()
        .serializeValuesWith(SerializationPair.fromSerializer(RedisSerializer.string()));
  }

  /** Each tenant has caches of its own, and a name may end in its TTL in seconds. */
  static class TenantManager extends RedisCacheManager {
    private final RedisCacheWriter writer;

    TenantManager(RedisCacheWriter writer) {
      super(writer, text().computePrefixWith(name -> name + ":").disableCachingNullValues());
      this.writer = writer;
    }

    @Override
    public Cache getCache(String name) {
      return super.getCache(name.replaceFirst("(#|$)", ":" + TENANT.get() + "$1"));
    }

    @Override
    protected RedisCache createRedisCache(String name, RedisCacheConfiguration defaults) {
      String[] parts = name.split("#");
      Duration ttl = Duration.ofSeconds(parts.length > 1 ? Long.parseLong(parts[1]) : 0);
      return new RedisCache(parts[0], writer, defaults.entryTtl(ttl)) {};
    }
  }

  static class Tenants {
    @Bean
    @Primary
    CacheManager memory() {
      return new ConcurrentMapCacheManager();
    }

    @Bean
    CacheManager redis(RedisConnectionFactory factory) {
      var manager =
          new TenantManager(
              RedisCacheWriter.nonLockingRedisCacheWriter(factory, BatchStrategies.scan(30)));
      manager.setTransactionAware(true);
      manager.initializeCaches();
      return manager;
    }
  }

  static class Users {
    @Cacheable(cacheNames = "users#600", cacheManager = "redis", key = "#key")
    public String get(String key, Supplier<String> database) {
      return database.get();
    }

    @Cacheable("rows")
    public String page(Supplier<String> database) {
      return database.get();
    }
  }

  /** Its Redis manager is no bean, and it has its own keys and its own way with errors. */
  static class Configurer implements CachingConfigurer {
    static final List<Cache> UNREADABLE = new CopyOnWriteArrayList<>();

    @Bean
    CacheManager manager(RedisConnectionFactory factory) {
      return new CompositeCacheManager(RedisCacheManager.create(factory));
    }

    @Override
    public KeyGenerator keyGenerator() {
      return (target, method, arguments) -> method.getName();
    }

    @Override
    public CacheErrorHandler errorHandler() {
      return new SimpleCacheErrorHandler() {
        @Override
        public void handleCacheGetError(RuntimeException failure, Cache cache, Object key) {
          UNREADABLE.add(cache);
        }
      };
    }
  }

  static class Idling {
    @Bean
    CacheManager manager(RedisConnectionFactory factory) {
      RedisCacheConfiguration timed =
          text().prefixCacheNameWith("v2:").entryTtl(Duration.ofHours(1));
      RedisCacheConfiguration idling = ReflectionTestUtils.invokeMethod(timed, "enableTimeToIdle");
      return RedisCacheManager.builder(factory).cacheDefaults(idling).enableStatistics().build();
    }
  }

  @Test
  void subclassWithTenantsAndItsOwnTtlsLoadsOnceForEachTenant() {
    String settings = "redonce.caches.users.prefix=users: redonce.caches.users.max-wait=10m";
    try (App app = App.on(server.port(), "lettuce", settings, Tenants.class, Users.class)) {
      Users users = app.bean(Users.class);
      final SlowLoad load = SlowLoad.begin(database -> users.get("1", database));
      final Waiters waiters = Waiters.begin(10, () -> users.get("1", () -> "own"));
      TENANT.set("other");
      assertThat(users.get("1", () -> "bob")).isEqualTo(stored("users:other:1")).isEqualTo("bob");
      TENANT.remove();
      load.end("ann");

      assertThat(waiters.results()).containsOnly("ann");
      assertThat(direct(redis -> redis.ttl("users:acme:1")).longValue()).isBetween(1L, 600L);

      // The cache refuses a null, and the lease is given up all the same.
      assertThatThrownBy(() -> users.get("2", () -> null))
          .isInstanceOf(IllegalArgumentException.class);
      String lease = direct(redis -> redis.keys("redonce:cache:*:2").stream().findAny()).orElse("");
      String holder = direct(redis -> redis.hget(lease, "lease"));
      assertThat(holder).isNull();

      app.context.getBean("redis", CacheManager.class).getCache("users").clear();
      assertThat(stored("users:acme:1")).isNull();
      String commands = direct(redis -> redis.info("commandstats"));
      assertThat(commands).contains("cmdstat_scan");
    }
  }

  @Test
  void configurerKeepsItsKeysAndItsErrorHandlerAndUnreadableValueIsReplaced() {
    try (App app = App.on(server.port(), "lettuce", Rows.PATIENT, Configurer.class, Users.class)) {
      Users users = app.bean(Users.class);
      SlowLoad load = SlowLoad.begin(users::page);
      Waiters waiters = Waiters.begin(10, () -> users.page(() -> "own"));
      load.end("row");
      assertThat(waiters.results()).containsOnly("row");

      direct(redis -> redis.set("rows::page", "not serialized"));
      App.eventually(() -> users.page(() -> "mended").equals("mended"));

      assertThat(users.page(() -> "again")).isEqualTo("mended");
      assertThat(Configurer.UNREADABLE).singleElement().isInstanceOf(RedisCache.class);

      // Such a load has no lease, and still its store neither waits for Redis nor fails.
      direct(redis -> redis.set("rows::page", "not serialized"));
      Supplier<String> duringCrash =
          () -> {
            server.kill();
            return "last";
          };
      assertTimeout(
          Duration.ofSeconds(30),
          () -> {
            while (!users.page(duringCrash).equals("last")) {
              Thread.sleep(10);
            }
          });
    }
  }

  @Test
  void managerKeepsItsTimeToIdleAndItsStatistics() {
    assumeTrue(ClassUtils.hasMethod(RedisCacheConfiguration.class, "enableTimeToIdle"));
    try (App app = App.on(server.port(), "lettuce", "", Rows.class, Idling.class)) {
      Rows rows = app.bean(Rows.class);
      SlowLoad load = SlowLoad.begin(database -> rows.get("k", database));
      rows.evict("k");
      load.end("old");
      assertThat(rows.get("k", () -> "new")).isEqualTo(stored("v2:rows::k")).isEqualTo("new");

      direct(redis -> redis.expire("v2:rows::k", 100));
      assertThat(rows.get("k", () -> "again")).isEqualTo("new");
      assertThat(direct(redis -> redis.ttl("v2:rows::k")).longValue()).isGreaterThan(100);
      var statistics = ((RedisCache) app.bean(CacheManager.class).getCache("rows")).getStatistics();
      assertThat(List.of(statistics.getHits(), statistics.getMisses())).containsExactly(1L, 2L);
    }
  }

  @Test
  void settingsOfOneCacheApplyToItAlone() {
    String settings =
        "spring.cache.redis.key-prefix=shop: redonce.caches.rows.ttl=700s"
            + " redonce.caches.rows.stale=100s";
    try (App app = App.on(server.port(), "lettuce", settings, Rows.class)) {
      app.bean(Rows.class).getFromTwo("k", () -> "row");

      assertThat(direct(redis -> redis.ttl("shop:rows::k")).longValue()).isBetween(701L, 800L);
      assertThat(direct(redis -> redis.ttl("shop:spares::k")).longValue()).isEqualTo(-1);
    }
    settings = "redonce.caches.users.prefix=users: redonce.caches.users.ttl=70s";
    try (App app = App.on(server.port(), "lettuce", settings, Tenants.class, Users.class)) {
      app.bean(Users.class).get("1", () -> "ann");

      assertThat(direct(redis -> redis.ttl("users:acme:1")).longValue()).isBetween(1L, 70L);
    }
  }

  @Test
  void settingsThatWouldDoNothingStopTheStart() {
    assertRefused("redonce.caches.rows.negative-ttl=1s", "negative-ttl");
    assertRefused("redonce.caches.rows.ttl=-1s", "its ttl is negative");
    assertRefused("redonce.caches.rows.lease=100ms", "before it is renewed");
    assertRefused("redonce.caches.rows.ttl-jitter=2", "ttl_jitter");
    assertRefused("redonce.caches.rows.ttl=1s redonce.cache.enabled=false", "enabled is false");
    assertRefused(
        "redonce.caches.rws.ttl=1s spring.cache.cache-names=rows spring.cache.type=simple",
        "has a cache of that name");
    assertRefused("redonce.caches.users.ttl=1s", "start with `users:acme:`", Tenants.class);
    assertRefused("redonce.cache.prefixes=product:*", "ends in `*`");
  }

  private void assertRefused(String settings, String reason, Class<?>... beans) {
    assertThatThrownBy(() -> App.on(server.port(), "lettuce", settings, beans).close())
        .hasStackTraceContaining(reason);
  }
}
