package io.redonce.tests;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import io.redonce.demo.Crowd;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.Supplier;
import org.junit.jupiter.api.Test;
import org.springframework.cache.CacheManager;
import org.springframework.cache.annotation.CacheEvict;
import org.springframework.cache.annotation.CachePut;
import org.springframework.cache.annotation.Cacheable;
import org.springframework.context.annotation.Bean;
import org.springframework.data.redis.cache.RedisCache;
import org.springframework.data.redis.cache.RedisCacheConfiguration;
import org.springframework.data.redis.cache.RedisCacheManager;
import org.springframework.data.redis.connection.RedisConnectionFactory;
import org.springframework.data.redis.serializer.RedisSerializationContext.SerializationPair;
import org.springframework.data.redis.serializer.RedisSerializer;

/** {@code @Cacheable(sync = true)} and its kin. */
class CacheTest extends WithRedis {
  static class Rows {
    @Cacheable(cacheNames = "rows", key = "#key", sync = true)
    public String get(String key, Supplier<String> database) {
      return database.get();
    }

    @CachePut(cacheNames = "rows", key = "#key")
    public String put(String key, String row) {
      return row;
    }

    @CacheEvict("rows")
    public void evict(String key) {}

    @CacheEvict(cacheNames = "rows", allEntries = true)
    public void clear() {}
  }

  static class OwnManager {
    @Bean
    CacheManager manager(RedisConnectionFactory factory) {
      var text = SerializationPair.fromSerializer(RedisSerializer.string());
      var defaults = RedisCacheConfiguration.defaultCacheConfig().serializeValuesWith(text);
      return RedisCacheManager.builder(factory)
          .cacheDefaults(
              defaults.prefixCacheNameWith("v2:").entryTtl(Duration.ofHours(1)).enableTimeToIdle())
          .enableStatistics()
          .build();
    }
  }

  /** One of the JVMs whose 250 callers all miss the key. The load lasts until all have. */
  static final class Instance {
    public static void main(String[] arguments) throws Exception {
      try (App app = new App(arguments[0], Rows.class)) {
        Supplier<String> database =
            () -> {
              app.increment("loads");
              App.eventually(() -> "1000".equals(app.redis().opsForValue().get("callers")));
              return "row";
            };
        Rows rows = app.bean(Rows.class);
        System.out.println("ready " + app.increment("instances"));
        System.in.read();
        List<String> got =
            Crowd.run(
                250,
                250,
                caller ->
                    () -> {
                      app.increment("callers");
                      return rows.get("hot", database);
                    });
        System.out.println("got " + Set.copyOf(got));
      }
    }
  }

  /** A load that has begun, and ends when the test says so. */
  private record SlowLoad(CompletableFuture<String> row, CompletableFuture<String> result) {
    static SlowLoad begin(Rows rows, String key) throws InterruptedException {
      CountDownLatch begun = new CountDownLatch(1);
      CompletableFuture<String> row = new CompletableFuture<>();
      Supplier<String> database =
          () -> {
            begun.countDown();
            return row.join();
          };
      SlowLoad load = new SlowLoad(row, inBackground(() -> rows.get(key, database)));
      begun.await();
      return load;
    }

    String end(String value) {
      row.complete(value);
      return result.join();
    }
  }

  private static <T> CompletableFuture<T> inBackground(Supplier<T> work) {
    return CompletableFuture.supplyAsync(work, task -> new Thread(task).start());
  }

  private App app(String driver, String properties) {
    return App.on(server.port(), driver, "~.timeout=60s " + properties, Rows.class);
  }

  @Test
  void thousandCallersInFourJvmsLoadColdKeyOnce() throws Exception {
    List<Process> jvms = new ArrayList<>();
    try {
      for (String driver : List.of("lettuce", "lettuce", "lettuce", "jedis")) {
        jvms.add(
            App.fork(
                Instance.class,
                "~.timeout=60s ~.port=" + server.port() + " ~.client-type=" + driver));
      }
      jvms.forEach(jvm -> App.hear(jvm, "ready"));
      for (Process jvm : jvms) {
        jvm.getOutputStream().close();
      }
      assertThat(jvms.stream().map(jvm -> App.hear(jvm, "got "))).containsOnly("[row]");
      assertThat(stored("loads")).isEqualTo("1");
    } finally {
      jvms.forEach(Process::destroyForcibly);
    }
  }

  @Drivers
  void changeDuringLoadLeavesNoOldValue(String driver) throws Exception {
    try (App one = app(driver, "");
        App other = app(driver, "")) {
      Rows here = one.bean(Rows.class);
      Rows there = other.bean(Rows.class);
      List<Runnable> changes =
          List.of(() -> there.evict("0"), there::clear, () -> there.put("2", "new"));
      for (int round = 0; round < changes.size(); round++) {
        SlowLoad load = SlowLoad.begin(here, "" + round);
        changes.get(round).run();

        assertThat(load.end("old")).isEqualTo("old");
        assertThat(here.get("" + round, () -> "new")).isEqualTo("new");
      }
      for (int round = 0; round < 100; round++) {
        String row = "row " + round;
        here.evict("0");
        assertThat(here.get("0", () -> row)).isEqualTo(row);
        assertThat(here.get("0", () -> "again")).isEqualTo(row);
      }
    }
  }

  @Drivers
  void waitersLeaveOtherCallsAloneAndTakeOverFromLoaderThatFails(String driver) throws Exception {
    try (App app = app(driver, "~.jedis.pool.max-active=1")) {
      Rows rows = app.bean(Rows.class);
      final SlowLoad load = SlowLoad.begin(rows, "k");
      AtomicInteger loads = new AtomicInteger();
      List<CompletableFuture<String>> waiters = new ArrayList<>();
      for (int waiter = 0; waiter < 100; waiter++) {
        waiters.add(inBackground(() -> rows.get("k", () -> "load " + loads.incrementAndGet())));
      }
      // The lease is renewed: its end moves on.
      String lease = direct(redis -> redis.keys("redonce:cache:*")).iterator().next();
      String until = direct(redis -> redis.hget(lease, "until"));
      App.eventually(() -> !until.equals(direct(redis -> redis.hget(lease, "until"))));

      assertThat(app.increment("tally")).isEqualTo(1);
      assertThat(rows.get("other", () -> "row")).isEqualTo("row");
      assertThat(waiters).noneMatch(CompletableFuture::isDone);

      load.row().completeExceptionally(new IllegalStateException("the database is down"));
      assertThatThrownBy(load.result()::join).hasRootCauseMessage("the database is down");
      assertThat(waiters.stream().map(CompletableFuture::join)).containsOnly("load 1");
    }
  }

  @Test
  void nobodyWaitsForItselfOrBeyondTheLimit() throws Exception {
    try (App app = app("lettuce", "")) {
      Rows rows = app.bean(Rows.class);
      assertThat(rows.get("k", () -> rows.get("k", () -> "inner") + "!")).isEqualTo("inner!");
    }
    try (App app = app("lettuce", "redonce.cache.max-wait=100ms")) {
      SlowLoad load = SlowLoad.begin(app.bean(Rows.class), "hung");
      assertThat(app.bean(Rows.class).get("hung", () -> "own")).isEqualTo("own");
      load.end("late");
    }
  }

  @Drivers
  void itKeepsAnsweringWhileRedisIsFrozenOrGone(String driver) throws Exception {
    try (App app = app(driver, App.HASTY)) {
      Rows rows = app.bean(Rows.class);
      rows.get("known", () -> "row");
      // A read that races with the server's word of the fill keeps no copy.
      for (int read = 0; read < 20; read++) {
        assertThat(rows.get("known", () -> "again")).isEqualTo("row");
        app.increment("warm");
      }
      App.signal("STOP", server.pid());
      CompletableFuture<Long> stuck = inBackground(() -> app.increment("tally"));

      for (String outage : List.of("frozen", "gone")) {
        AtomicInteger loads = new AtomicInteger();
        assertThat(rows.get("known", () -> "again")).isEqualTo("row");
        assertThat(
                Crowd.run(
                    50,
                    50,
                    caller -> () -> rows.get(outage, () -> "load " + loads.incrementAndGet())))
            .containsOnly("load 1");
        if (outage.equals("frozen")) {
          assertThat(stuck).isNotDone();
          server.kill();
        }
      }
      server.start();
      App.eventually(() -> rows.get("known", () -> "fresh").equals("fresh"));
    }
  }

  @Drivers
  void instancesWithAndWithoutTheStarterShareEntries(String driver) {
    String ttl = "spring.cache.redis.time-to-live=10m";
    try (App with = app(driver, ttl);
        App without = app(driver, ttl + " redonce.enabled=false")) {
      Rows ours = with.bean(Rows.class);
      Rows springs = without.bean(Rows.class);
      ours.get("a", () -> "row");
      springs.get("b", () -> "row");
      ours.get("null", () -> null);

      assertThat(springs.get("a", () -> "again"))
          .isEqualTo(ours.get("b", () -> "again"))
          .isEqualTo("row");
      assertThat(springs.get("null", () -> "again")).isNull();
      byte[] entry = direct(redis -> redis.dump("rows::a"));
      assertThat(entry).isEqualTo(direct(redis -> redis.dump("rows::b")));
      assertThat(direct(redis -> redis.ttl("rows::a")).longValue()).isBetween(1L, 600L);
      springs.evict("b");
      App.eventually(() -> ours.get("b", () -> "new").equals("new"));
    }
  }

  @Test
  void managerOfTheApplicationsOwnGetsLeasesAndKeepsItsSettings() throws Exception {
    try (App app = App.on(server.port(), "lettuce", "", Rows.class, OwnManager.class)) {
      Rows rows = app.bean(Rows.class);
      SlowLoad load = SlowLoad.begin(rows, "k");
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
}
