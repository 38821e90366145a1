package io.redonce.tests;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;
import static org.junit.jupiter.api.Assertions.assertTimeout;

import io.redonce.demo.Crowd;
import io.redonce.spring.NotExecutedException;
import java.sql.Connection;
import java.time.Duration;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Phaser;
import java.util.function.Consumer;
import java.util.function.Supplier;
import javax.sql.DataSource;
import org.junit.jupiter.api.Test;
import org.springframework.cache.CacheManager;
import org.springframework.context.annotation.Bean;
import org.springframework.data.redis.cache.RedisCacheManager;
import org.springframework.data.redis.connection.RedisConnectionFactory;
import org.springframework.jdbc.core.JdbcTemplate;
import org.springframework.jdbc.datasource.ConnectionHolder;
import org.springframework.transaction.TransactionStatus;
import org.springframework.transaction.support.TransactionSynchronizationManager;
import org.springframework.transaction.support.TransactionTemplate;

/** The cache annotations inside the transactions of a real database. */
class CacheTransactionTest extends WithRedis {
  static class AwareManager {
    @Bean
    CacheManager manager(RedisConnectionFactory factory) {
      return RedisCacheManager.builder(factory).transactionAware().build();
    }
  }

  @Test
  void callersWhoHoldEveryConnectionDoNotWaitForLoaderThatNeedsOne() throws Exception {
    try (App app = App.on(server.port(), "lettuce", Rows.PATIENT, Rows.class, Database.class)) {
      Rows rows = app.bean(Rows.class);
      Supplier<String> query = () -> Database.read(app.bean(JdbcTemplate.class));
      for (String key : List.of("plain", "sync")) {
        SlowLoad load = SlowLoad.begin(pause -> rows.get(key, () -> pause.get() + query.get()));
        Phaser full = new Phaser(Database.CONNECTIONS);
        Supplier<String> holder =
            () -> {
              full.arriveAndAwaitAdvance();
              return key.equals("sync") ? rows.getInSync(key, query) : rows.get(key, query);
            };

        List<String> got =
            Crowd.run(
                Database.CONNECTIONS,
                Database.CONNECTIONS,
                caller -> () -> app.bean(TransactionTemplate.class).execute(it -> holder.get()));

        assertThat(got).containsOnly("old");
        // They have stored it, since the loader might wait long for its connection.
        assertThat(rows.get(key, () -> "again")).isEqualTo("old");
        assertThat(load.end("the ")).isEqualTo("the old");
      }
      SlowLoad first = SlowLoad.begin(database -> rows.get("k", database));
      SlowLoad second =
          SlowLoad.begin(
              database ->
                  app.bean(TransactionTemplate.class).execute(it -> rows.get("k", database)));
      rows.evict("k");
      second.end("old");
      first.end("old");
      assertThat(rows.get("k", () -> "new")).isEqualTo("new");
    }
  }

  @Test
  void callerWhoHoldsConnectionOutsideTransactionDoesNotWaitEither() throws Exception {
    try (App app = App.on(server.port(), "lettuce", Rows.PATIENT, Rows.class, Database.class);
        Connection held = app.bean(DataSource.class).getConnection()) {
      Rows rows = app.bean(Rows.class);
      final SlowLoad load = SlowLoad.begin(database -> rows.get("k", database));
      TransactionSynchronizationManager.bindResource(this, new ConnectionHolder(held));
      try {
        assertThat(rows.get("k", () -> "own")).isEqualTo("own");
      } finally {
        TransactionSynchronizationManager.unbindResource(this);
      }
      assertThat(load.end("row")).isEqualTo("row");
    }
  }

  @Test
  void rowThatIsCachedBeforeTheTransactionEndsIsEvictedAgain() {
    try (App one = App.on(server.port(), "lettuce", "", Rows.class, Database.class);
        App other = App.on(server.port(), "lettuce", "", Rows.class)) {
      Rows here = one.bean(Rows.class);
      Rows there = other.bean(Rows.class);
      JdbcTemplate sql = one.bean(JdbcTemplate.class);
      TransactionTemplate transactions = one.bean(TransactionTemplate.class);
      Supplier<String> query = () -> Database.read(sql);
      for (Runnable eviction :
          List.<Runnable>of(() -> here.evict("k"), () -> here.evictFirst("k"), here::clear)) {
        sql.update("update product set name = 'old'");
        transactions.executeWithoutResult(
            transaction -> {
              sql.update("update product set name = 'new'");
              eviction.run();
              App.eventually(() -> there.get("k", query).equals("old"));
              assertThat(stored("rows::k")).isNotNull();
            });

        assertThat(here.get("k", query)).isEqualTo("new");
      }
      transactions.executeWithoutResult(
          transaction -> {
            sql.update("update product set name = 'never'");
            here.evict("k");
            assertThat(here.get("k", query)).isEqualTo("never");
            transaction.setRollbackOnly();
          });
      assertThat(here.get("k", query)).isEqualTo("new");

      transactions.executeWithoutResult(
          transaction -> {
            here.evict("k");
            here.put("k", "put");
          });
      assertThat(here.get("k", query)).isEqualTo("put");
    }
  }

  /** On Jedis, since Boot 4's own writer never fails an eviction on Lettuce. */
  @Test
  void evictionInOutageRollsItsTransactionBack() {
    String settings = "~.timeout=1s redonce.caches.rows.ttl=1h";
    try (App app = App.on(server.port(), "jedis", settings, Rows.class, Database.class)) {
      JdbcTemplate sql = app.bean(JdbcTemplate.class);
      Consumer<TransactionStatus> change =
          transaction -> {
            sql.update("update product set name = 'new'");
            app.bean(Rows.class).evict("k");
          };
      server.kill();

      assertThatThrownBy(() -> app.bean(TransactionTemplate.class).executeWithoutResult(change))
          .isInstanceOf(NotExecutedException.class);
      assertThat(Database.read(sql)).isEqualTo("old");
    }
  }

  @Drivers
  void outageThatMeetsOnlyTheSecondEvictionsNeitherFailsNorHoldsTheCommit(String driver) {
    try (App app = App.on(server.port(), driver, Rows.PATIENT, Rows.class, Database.class)) {
      Rows rows = app.bean(Rows.class);
      Consumer<TransactionStatus> change =
          transaction -> {
            rows.evict("k");
            rows.clear();
            server.kill();
          };

      assertTimeout(
          Duration.ofSeconds(30),
          () -> app.bean(TransactionTemplate.class).executeWithoutResult(change));
    }
  }

  @Test
  void awareManagerStoresAtTheCommitAndNotAfterRollbackOrEviction() {
    try (App app =
        App.on(
            server.port(),
            "lettuce",
            Rows.PATIENT,
            Rows.class,
            Database.class,
            AwareManager.class)) {
      Rows rows = app.bean(Rows.class);
      TransactionTemplate transactions = app.bean(TransactionTemplate.class);
      SlowLoad load =
          SlowLoad.begin(database -> transactions.execute(it -> rows.get("a", database)));
      Waiters waiters = Waiters.begin(10, () -> rows.get("a", () -> "own"));
      load.end("row");
      assertThat(waiters.results()).containsOnly("row");

      transactions.executeWithoutResult(
          transaction -> {
            rows.get("b", () -> "never");
            assertThat(rows.get("b", () -> "never again")).isEqualTo("never again");
            assertThat(stored("rows::b")).isNull();
            transaction.setRollbackOnly();
          });
      assertThat(rows.get("b", () -> "row")).isEqualTo("row");

      transactions.executeWithoutResult(
          transaction -> {
            rows.get("c", () -> "old");
            CompletableFuture.runAsync(() -> rows.evict("c")).join();
          });
      assertThat(rows.get("c", () -> "new")).isEqualTo("new");
    }
  }
}
