package io.redonce.tests;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import io.redonce.demo.Crowd;
import io.redonce.spring.NotExecutedException;
import io.redonce.spring.UnknownOutcomeException;
import java.net.BindException;
import java.net.InetSocketAddress;
import java.net.ServerSocket;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.Consumer;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.extension.ExtendWith;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.springframework.beans.BeanWrapperImpl;
import org.springframework.boot.test.system.CapturedOutput;
import org.springframework.boot.test.system.OutputCaptureExtension;
import org.springframework.dao.DataAccessException;
import org.springframework.data.redis.connection.RedisConnectionFactory;
import org.springframework.data.redis.connection.lettuce.LettuceConnectionFactory;
import org.springframework.data.redis.core.ReactiveStringRedisTemplate;
import org.springframework.data.redis.listener.ChannelTopic;
import org.springframework.data.redis.listener.RedisMessageListenerContainer;
import redis.clients.jedis.Jedis;

/** The life of the proxy that the starter runs, and the hop to it. */
class ChildTest extends WithRedis {
  /** An application that stays up until it is killed. */
  static final class Idle {
    public static void main(String[] arguments) throws Exception {
      System.out.println("counted " + new App(arguments[0]).increment("tally"));
      System.in.read();
    }
  }

  @ParameterizedTest
  @CsvSource({"lettuce,false", "lettuce,true", "jedis,false"})
  void killedUnderLoadItRepeatsNothingAndEachExceptionIsTrue(String driver, boolean reactive)
      throws Exception {
    Map<String, String> told = new ConcurrentHashMap<>();
    AtomicInteger confirmed = new AtomicInteger();
    AtomicBoolean over = new AtomicBoolean();
    try (App app = App.on(server.port(), driver, "~.timeout=60s")) {
      Consumer<String> order =
          reactive
              ? id ->
                  app.bean(ReactiveStringRedisTemplate.class)
                      .opsForHash()
                      .increment("runs", id, 1)
                      .block()
              : id -> app.redis().opsForHash().increment("runs", id, 1);
      Runnable killer =
          () -> {
            try {
              for (int kill = 0; kill <= 5; kill++) {
                int goal = confirmed.get() + 300;
                App.eventually(() -> confirmed.get() > goal);
                if (kill < 5) {
                  App.killProxy();
                }
              }
            } finally {
              over.set(true);
            }
          };
      Crowd.run(
          17,
          17,
          worker ->
              () -> {
                if (worker == 0) {
                  killer.run();
                }
                for (int count = 0; !over.get(); count++) {
                  String id = worker + ":" + count;
                  try {
                    order.accept(id);
                    told.put(id, "confirmed");
                    confirmed.incrementAndGet();
                  } catch (NotExecutedException failure) {
                    told.put(id, "not executed");
                  } catch (UnknownOutcomeException failure) {
                    told.put(id, "unknown");
                  }
                }
                return null;
              });
    }

    Map<String, String> runs = direct(redis -> redis.hgetAll("runs"));
    assertThat(Set.copyOf(runs.values())).containsExactly("1");
    assertThat(told).containsValue("unknown");
    told.forEach(
        (id, outcome) -> {
          if (!outcome.equals("unknown")) {
            assertThat(runs.containsKey(id)).as(outcome).isEqualTo(outcome.equals("confirmed"));
          }
        });
  }

  @ParameterizedTest
  @CsvSource({"lettuce,true", "lettuce,false", "jedis,true"})
  void transactionThatLosesItsProxyDoesNotGoOnOutsideOfIt(String driver, boolean pooled) {
    try (App app =
        App.on(server.port(), driver, "~.timeout=60s ~.lettuce.pool.enabled=" + pooled)) {
      Runnable restart =
          () -> {
            App.killProxy();
            // On another thread, and so outside of the transaction.
            App.eventually(() -> app.increment("other") > 0);
          };

      assertThatThrownBy(() -> OutcomesTest.transaction(app, restart))
          .isInstanceOfAny(NotExecutedException.class, UnknownOutcomeException.class);
      assertThat(stored("tally")).isNull();
      assertThat(OutcomesTest.transaction(app, () -> {})).containsExactly(1L, 2L);
    }
  }

  @Drivers
  void listenersHearAgainAfterRestart(String driver) throws Exception {
    Set<String> heard = ConcurrentHashMap.newKeySet();
    try (App app = App.on(server.port(), driver, "~.timeout=60s")) {
      var container = new RedisMessageListenerContainer();
      container.setConnectionFactory(app.bean(RedisConnectionFactory.class));
      container.setRecoveryInterval(1);
      container.addMessageListener(
          (message, pattern) -> heard.add(new String(message.getBody(), UTF_8)),
          new ChannelTopic("news"));
      container.afterPropertiesSet();
      container.start();

      for (String news : new String[] {"before", "after"}) {
        App.eventually(
            () -> direct(redis -> redis.publish("news", news)) >= 0 && heard.contains(news));
        if (news.equals("before")) {
          App.killProxy();
        }
      }
      container.destroy();
    }
  }

  @Drivers
  void idleConnectionsDoNotFailCallsAfterRestart(String driver) throws Exception {
    try (App app = App.on(server.port(), driver, "~.timeout=60s")) {
      Crowd.run(8, 200, call -> () -> app.increment("tally"));
      App.killProxy();
      App.eventually(() -> direct(redis -> redis.clientList().lines().count()) == 1);
      App.proxy();
      App.eventually(() -> app.redis().hasKey("tally"));

      Crowd.run(8, 200, call -> () -> app.increment("tally"));
      assertThat(stored("tally")).isEqualTo("400");
    }
  }

  @Drivers
  void frozenProxyLeavesWriteUnknown(String driver) throws Exception {
    try (App app = App.on(server.port(), driver, "~.timeout=500ms")) {
      App.eventually(() -> app.increment("warm") > 0);
      App.signal("STOP", App.proxy().pid());
      assertThatThrownBy(() -> app.increment("tally"))
          .isInstanceOf(UnknownOutcomeException.class)
          .hasMessageContaining("no reply from the redonce proxy");
      App.signal("CONT", App.proxy().pid());
    }
  }

  @Drivers
  void whileItCannotStartCallsAreNotExecutedAndItsPortStaysTaken(
      String driver, @TempDir Path folder) throws Exception {
    Path link =
        Files.createSymbolicLink(
            folder.resolve("redonce"), Path.of(System.getenv("REDONCE_PROGRAM")));
    try (App app = App.on(server.port(), driver, "~.timeout=500ms redonce.program=" + link);
        ServerSocket intruder = new ServerSocket()) {
      App.eventually(() -> app.increment("warm") > 0);
      Files.move(link, folder.resolve("away"));
      App.killProxy();
      App.eventually(() -> failureOf(() -> app.increment("warm")) instanceof NotExecutedException);

      assertThatThrownBy(() -> app.increment("tally")).isInstanceOf(NotExecutedException.class);
      var port =
          new BeanWrapperImpl(app.bean(RedisConnectionFactory.class)).getPropertyValue("port");
      intruder.setReuseAddress(true);
      assertThatThrownBy(() -> intruder.bind(new InetSocketAddress("127.0.0.1", (int) port)))
          .isInstanceOf(BindException.class);

      Files.move(folder.resolve("away"), link);
      App.eventually(() -> app.increment("warm") > 0);
      assertThat(stored("tally")).isNull();
    }
  }

  private static DataAccessException failureOf(Runnable call) {
    try {
      call.run();
      return null;
    } catch (DataAccessException failure) {
      return failure;
    }
  }

  @Test
  void itEndsWithItsJvmEvenAfterKillAndCleansUp() throws Exception {
    Process jvm = App.fork(Idle.class, "~.port=" + server.port());
    try {
      assertThat(App.hear(jvm, "counted ")).isEqualTo("1");
      ProcessHandle proxy = App.proxyOf(jvm.toHandle());
      assertThat(direct(Jedis::dbSize)).isEqualTo(2);

      jvm.toHandle().destroyForcibly();
      // An orphan that has ended has no command, though nobody may have reaped it.
      App.eventually(() -> proxy.info().command().isEmpty());
      assertThat(direct(Jedis::dbSize)).isEqualTo(1);
    } finally {
      jvm.destroyForcibly();
    }
  }

  @Test
  @ExtendWith(OutputCaptureExtension.class)
  void itsLogIsTheApplicationsAndNobodyElseGetsIn(CapturedOutput log) throws Exception {
    direct(redis -> redis.configSet("requirepass", "s3cr3t"));
    try (App app =
        App.on(server.port(), "lettuce", "~.password=s3cr3t logging.level.io.redonce=debug")) {
      assertThat(app.increment("tally")).isEqualTo(1);
      var factory = app.bean(LettuceConnectionFactory.class);
      try (Jedis stranger = new Jedis("127.0.0.1", factory.getPort())) {
        assertThatThrownBy(() -> stranger.get("tally")).hasMessageContaining("NOAUTH");
      }
      String visible = App.proxy().info().commandLine().orElseThrow() + log.getAll();
      assertThat(visible).doesNotContain("s3cr3t", factory.getPassword());
      assertThat(log.getAll()).containsPattern("INFO.*io.redonce.proxy.*listening");
    }
    assertThat(App.proxies(ProcessHandle.current())).isEmpty();
  }
}
