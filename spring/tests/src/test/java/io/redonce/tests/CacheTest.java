package io.redonce.tests;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import io.micrometer.core.instrument.MeterRegistry;
import io.redonce.demo.Crowd;
import io.redonce.demo.RedisServer;
import io.redonce.spring.NotExecutedException;
import io.redonce.spring.Redonce;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Phaser;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.BiFunction;
import java.util.function.Supplier;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;
import org.junit.jupiter.params.provider.ValueSource;
import org.springframework.cache.Cache;
import org.springframework.cache.CacheManager;
import org.springframework.dao.DataAccessException;
import redis.clients.jedis.Jedis;

/** The cache annotations, on Boot's own cache manager. */
class CacheTest extends WithRedis {
  private interface Read extends BiFunction<String, Supplier<String>, String> {}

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

  private App app(String driver, String properties) {
    return App.on(server.port(), driver, Rows.PATIENT + " " + properties, Rows.class);
  }

  @Test
  void thousandCallersInFourJvmsLoadColdKeyOnce() throws Exception {
    List<Process> jvms = new ArrayList<>();
    try {
      for (String driver : List.of("lettuce", "lettuce", "lettuce", "jedis")) {
        // So many threads can starve the server, which must not pass for an outage.
        String settings =
            Rows.PATIENT
                + " redonce.caches.rows.local-after=1m ~.port="
                + server.port()
                + " ~.client-type="
                + driver;
        jvms.add(App.fork(Instance.class, settings));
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

  @Test
  void eachKindOfCacheableLoadsOnce() {
    try (App app = app("lettuce", "")) {
      Rows rows = app.bean(Rows.class);
      Map<String, Read> reads = new LinkedHashMap<>();
      reads.put("plain", rows::get);
      reads.put("sync", rows::getInSync);
      reads.put("unless", rows::getUnlessNull);
      reads.put("optional", (key, database) -> rows.getOptional(key, database).orElseThrow());
      reads.put("two", rows::getFromTwo);
      reads.put("caching", (key, database) -> rows.getOrRenew(key, false, database));
      reads.forEach(
          (key, read) -> {
            SlowLoad load = SlowLoad.begin(database -> read.apply(key, database));
            Waiters waiters = Waiters.begin(10, () -> read.apply(key, () -> "own"));

            assertThat(load.end("row")).isEqualTo("row");
            assertThat(waiters.results()).as(key).containsOnly("row");
          });
      Cache spares = app.bean(CacheManager.class).getCache("spares");
      assertThat(spares.get("two", String.class)).isEqualTo("row");

      // A hit in the second cache waits for no load of the first, and neither does a put.
      final SlowLoad load = SlowLoad.begin(database -> rows.get("k", database));
      spares.put("k", "spare");
      assertThat(rows.getFromTwo("k", () -> "own")).isEqualTo("spare");
      assertThat(app.bean(CacheManager.class).getCache("rows").get("k")).isNull();
      assertThat(rows.getOrRenew("k", true, () -> "new")).isEqualTo("new");
      load.end("old");
      assertThat(rows.get("k", () -> "own")).isEqualTo("new");
    }
  }

  @Drivers
  void changeDuringLoadLeavesNoOldValue(String driver) {
    try (App one = app(driver, "");
        App other = app(driver, "")) {
      Rows here = one.bean(Rows.class);
      Rows there = other.bean(Rows.class);
      List<Runnable> changes =
          List.of(() -> there.evict("0"), there::clear, () -> there.put("2", "new"));
      for (int round = 0; round < changes.size(); round++) {
        String key = "" + round;
        SlowLoad load = SlowLoad.begin(database -> here.get(key, database));
        changes.get(round).run();

        assertThat(load.end("old")).isEqualTo("old");
        assertThat(here.get(key, () -> "new")).isEqualTo("new");
      }
      for (int round = 0; round < 100; round++) {
        String row = "row " + round;
        if (round % 2 == 0) {
          here.evict("0");
        } else {
          one.redis().delete("rows::0");
        }
        assertThat(here.get("0", () -> row)).isEqualTo(row);
        assertThat(here.get("0", () -> "again")).isEqualTo(row);
      }
    }
  }

  @Drivers
  void waitersLeaveOtherCallsAloneAndAllGoOnWhenLoadComesToNothing(String driver) {
    try (App app = app(driver, "~.jedis.pool.max-active=1")) {
      Rows rows = app.bean(Rows.class);
      for (String key : List.of("throws", "unless")) {
        final SlowLoad load = SlowLoad.begin(database -> rows.getUnlessNull(key, database));
        // None of their loads ends before all have begun.
        Phaser together = new Phaser(100);
        Supplier<String> database = () -> together.arriveAndAwaitAdvance() > 0 ? null : "?";
        final Waiters waiters = Waiters.begin(100, () -> rows.getUnlessNull(key, database));
        // The lease is renewed: its end moves on.
        String lease = direct(redis -> redis.keys("redonce:cache:*" + key)).iterator().next();
        String until = direct(redis -> redis.hget(lease, "until"));
        App.eventually(() -> !until.equals(direct(redis -> redis.hget(lease, "until"))));

        assertThat(app.increment(key)).isEqualTo(1);
        assertThat(rows.get("other", () -> "row")).isEqualTo("row");
        assertThat(together.getArrivedParties() + together.getPhase()).isZero();

        if (key.equals("throws")) {
          load.fail("no such product");
          assertThatThrownBy(load.result()::join).hasRootCauseMessage("no such product");
        } else {
          assertThat(load.end(null)).isNull();
        }
        assertThat(waiters.results()).hasSize(100).containsOnlyNulls();
      }
    }
  }

  @Test
  void nobodyWaitsForItselfOrBeyondTheLimit() {
    try (App app = app("lettuce", "")) {
      Rows rows = app.bean(Rows.class);
      assertThat(rows.get("k", () -> rows.get("k", () -> "inner") + "!")).isEqualTo("inner!");
      assertThat(rows.get("k", () -> "again")).isEqualTo("inner!");
    }
    try (App app =
        App.on(
            server.port(),
            "lettuce",
            "redonce.cache.max-wait=100ms redonce.caches.rows.max-wait=10m",
            Rows.class)) {
      Rows rows = app.bean(Rows.class);
      SlowLoad load = SlowLoad.begin(database -> rows.get("hung", database));
      assertThat(rows.getInSync("hung", () -> "own")).isEqualTo("own");
      // The lease of a load that hangs runs out, and another takes over.
      assertThat(rows.get("hung", () -> "next")).isEqualTo("next");
      load.end("late");
      assertThat(rows.get("hung", () -> "again")).isEqualTo("next");
    }
    try (App app = App.on(server.port(), "lettuce", "", Rows.class)) {
      Rows rows = app.bean(Rows.class);
      SlowLoad load = SlowLoad.begin(database -> rows.get("slow", database));
      assertThat(rows.get("slow", () -> "own")).isEqualTo("own");
      load.end("row");
      assertThat(rows.get("slow", () -> "again")).isEqualTo("row");
    }
  }

  @Test
  void oneCallerRefreshesAndItsFailureCostsNothingWhileTheValueIsGood() {
    // With these, every value is due for a refresh from the start.
    String stale = "redonce.caches.rows.ttl=1ms redonce.caches.rows.stale=10m";
    try (App app = app("lettuce", stale)) {
      Rows rows = app.bean(Rows.class);
      for (Read read : List.<Read>of(rows::get, rows::getInSync, rows::getFromTwo)) {
        rows.clear();
        read.apply("k", () -> "first");
        AtomicInteger failures = new AtomicInteger();
        Supplier<String> broken =
            () -> {
              throw new IllegalStateException("failure " + failures.incrementAndGet());
            };
        while (failures.get() == 0) {
          assertThat(read.apply("k", broken)).isEqualTo("first");
        }
        Supplier<String> database = () -> rows.get("k", () -> "?") + " and second";
        App.eventually(() -> !read.apply("k", database).equals("first"));
        Cache cache = app.bean(CacheManager.class).getCache("rows");
        assertThat(cache.get("k", String.class)).isEqualTo("first and second");
      }
    }
  }

  @Test
  void keyThatIsReadIsLoadedAgainBeforeItExpires() {
    try (App app =
        app("lettuce", "redonce.caches.rows.ttl=8s redonce.caches.rows.early-refresh=9")) {
      Rows rows = app.bean(Rows.class);
      rows.get("k", () -> "first");
      Supplier<String> database = () -> "there: " + direct(redis -> redis.exists("rows::k"));

      App.eventually(() -> !rows.get("k", database).equals("first"));

      assertThat(rows.get("k", database)).isEqualTo("there: true");
    }
  }

  @Test
  void missThatGetsNoPlaceFailsAndSparesTheDatabase() {
    String cap = "redonce.caches.rows.max-loads=1 redonce.caches.rows.max-wait=100ms";
    try (App app = App.on(server.port(), "lettuce", cap, Rows.class)) {
      Rows rows = app.bean(Rows.class);
      SlowLoad load = SlowLoad.begin(database -> rows.get("a", database));

      assertThatThrownBy(() -> rows.get("b", () -> "row"))
          .isInstanceOf(DataAccessException.class)
          .hasMessageContaining("max_loads");

      load.end("row");
      assertThat(rows.get("b", () -> rows.get("c", () -> "nested"))).isEqualTo("nested");
    }
  }

  @Drivers
  void itKeepsAnsweringWhileRedisIsFrozenOrGone(String driver) throws Exception {
    try (App app = app(driver, App.HASTY + " redonce.caches.rows.outage-age=5m")) {
      Rows rows = app.bean(Rows.class);
      rows.get("known", () -> "row");
      // A read that races with the server's word of the fill keeps no copy.
      for (int read = 0; read < 20; read++) {
        assertThat(rows.get("known", () -> "again")).isEqualTo("row");
        app.increment("warm");
      }
      App.signal("STOP", server.pid());
      CompletableFuture<Long> stuck = SlowLoad.inBackground(() -> app.increment("tally"));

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
  void changesThatMeetRestartDoNotFailAndLeaveNoOldValue(String driver, @TempDir Path folder)
      throws Exception {
    String settings = Rows.PATIENT + " " + App.HASTY + " spring.cache.redis.time-to-live=1h";
    try (RedisServer saving = new RedisServer("--dir", folder.toString());
        App app = App.on(saving.port(), driver, settings, Rows.class)) {
      Rows rows = app.bean(Rows.class);
      rows.get("evicted", () -> "old");
      rows.get("put", () -> "old");
      app.redis().opsForValue().set("by hand", "old");
      app.increment("saved");
      save(saving);
      saving.kill();

      final List<CompletableFuture<?>> changes =
          List.of(
              inBackground(() -> rows.evict("evicted")),
              inBackground(() -> rows.put("put", "new")),
              inBackground(() -> app.bean(Redonce.class).evict(app.redis(), "by hand")));
      App.eventually(() -> deletesOwed(app) == changes.size());
      assertThat(rows.get("evicted", () -> "new")).isEqualTo("new");
      saving.start();

      changes.forEach(CompletableFuture::join);
      assertThat(app.increment("saved")).isEqualTo(2);
      assertThat(app.redis().hasKey("by hand")).isFalse();
      App.eventually(() -> !app.redis().hasKey("rows::evicted"));
      assertThat(rows.get("put", () -> "new")).isEqualTo("new");
    }
  }

  /** The cache's reads have their own connections, so Lettuce first connects in the outage. */
  @Test
  void changesSitOutRestartThoughOnlyTheCacheHasUsedRedis() throws Exception {
    try (App app = app("lettuce", App.HASTY)) {
      Rows rows = app.bean(Rows.class);
      rows.get("k", () -> "old");
      server.kill();

      CompletableFuture<Void> changes =
          CompletableFuture.allOf(
              inBackground(() -> rows.evict("k")),
              inBackground(() -> rows.put("put", "new")),
              inBackground(rows::clear));
      changes.copy().completeOnTimeout(null, 4, TimeUnit.SECONDS).join();
      server.start();

      changes.join();
    }
  }

  /** On Jedis, since Boot 4's own writer does not wait for a change on Lettuce, and never fails. */
  @ParameterizedTest
  @ValueSource(strings = {"", "spring.cache.redis.time-to-live=1h", "redonce.caches.rows.ttl=1h"})
  void changesFailInLongOutageAsTheyDoDirectlyAndTheirKeysGoAfterIt(
      String ttl, @TempDir Path folder) throws Exception {
    String settings = "~.timeout=1s " + App.HASTY + " " + ttl;
    try (RedisServer saving = new RedisServer("--dir", folder.toString());
        App app = App.on(saving.port(), "jedis", settings, Rows.class)) {
      Rows rows = app.bean(Rows.class);
      rows.put("evicted", "old");
      rows.put("put", "old");
      rows.put("cleared", "old");
      app.redis().opsForValue().set("by hand", "old");
      app.increment("saved");
      save(saving);
      saving.kill();

      for (Runnable change :
          List.<Runnable>of(
              () -> rows.evict("evicted"),
              () -> rows.put("put", "new"),
              rows::clear,
              () -> app.bean(Redonce.class).evict(app.redis(), "by hand"))) {
        assertThatThrownBy(change::run).isInstanceOf(DataAccessException.class);
      }
      assertThat(rows.get("evicted", () -> "new")).isEqualTo("new");

      saving.start();
      App.eventually(() -> app.redis().keys("*").equals(Set.of("saved")));
    }
  }

  private static CompletableFuture<?> inBackground(Runnable change) {
    return CompletableFuture.runAsync(change, task -> new Thread(task).start());
  }

  private static void save(RedisServer server) {
    try (Jedis redis = new Jedis("127.0.0.1", server.port())) {
      redis.save();
    }
  }

  private static double deletesOwed(App app) {
    return app.bean(MeterRegistry.class).get("redonce.cache.deletes.owed").gauge().value();
  }

  @Test
  void loadOutlivesItsProxyAndCallThatFrozenProxyLeavesUnansweredEnds() throws Exception {
    try (App app = App.on(server.port(), "lettuce", "~.timeout=1s", Rows.class)) {
      Rows rows = app.bean(Rows.class);
      App.eventually(() -> app.increment("warm") > 0);
      SlowLoad load = SlowLoad.begin(database -> rows.get("k", database));
      App.killProxy();
      assertThat(load.end("row")).isEqualTo("row");
      App.eventually(() -> rows.get("k", () -> "row").equals(rows.get("k", () -> "again")));

      App.signal("STOP", App.proxy().pid());
      assertThatThrownBy(() -> rows.get("k", () -> "own"))
          .isInstanceOf(NotExecutedException.class)
          .hasMessageContaining("no reply from the redonce proxy");
      App.signal("CONT", App.proxy().pid());
    }
  }

  @ParameterizedTest
  @EnumSource(names = {"SENTINEL", "CLUSTER"})
  void itLoadsOnceClearsAndAnswersThroughCrashOn(Topology.Kind kind) throws Exception {
    try (Topology topology = new Topology(kind);
        App app =
            new App(
                topology.properties() + " " + Rows.PATIENT + " redonce.caches.rows.ttl=1h",
                Rows.class)) {
      Rows rows = app.bean(Rows.class);
      SlowLoad load = SlowLoad.begin(database -> rows.get("k", database));
      Waiters waiters = Waiters.begin(10, () -> rows.get("k", () -> "own"));
      load.end("row");
      assertThat(waiters.results()).containsOnly("row");

      List<String> keys = List.of("a", "b", "c", "d", "e", "f", "k");
      keys.forEach(key -> rows.put(key, "old"));
      rows.clear();
      assertThat(keys.stream().map(key -> rows.get(key, () -> "new"))).containsOnly("new");

      topology.crash("rows::k");
      final CompletableFuture<?> eviction = inBackground(() -> rows.evict("k"));
      App.eventually(() -> rows.get("k", () -> "newer").equals("newer"));
      topology.recover("rows::k");
      eviction.join();
      App.eventually(() -> !app.redis().hasKey("rows::k"));
    }
  }

  @Test
  void clearWalksTheKeysOnceAsSpringDoes() {
    try (App app = app("lettuce", "")) {
      Rows rows = app.bean(Rows.class);
      rows.get("k", () -> "old");
      direct(redis -> redis.set("other:rows::k", "kept"));

      rows.clear();

      String commands = direct(redis -> redis.info("commandstats"));
      assertThat(commands).contains("cmdstat_keys:calls=1,").doesNotContain("cmdstat_scan");
      assertThat(rows.get("k", () -> "new")).isEqualTo("new");
      assertThat(stored("other:rows::k")).isEqualTo("kept");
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
      springs.getInSync("b", () -> "row");
      App.eventually(() -> stored("rows::b") != null);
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
}
