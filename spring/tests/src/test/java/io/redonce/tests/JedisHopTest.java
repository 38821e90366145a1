package io.redonce.tests;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import com.sun.management.UnixOperatingSystemMXBean;
import io.redonce.spring.NotExecutedException;
import io.redonce.spring.UnknownOutcomeException;
import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.net.Socket;
import java.net.SocketException;
import java.net.SocketTimeoutException;
import java.net.StandardProtocolFamily;
import java.net.UnixDomainSocketAddress;
import java.nio.ByteBuffer;
import java.nio.channels.Channels;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.concurrent.FutureTask;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.stream.Stream;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.springframework.data.redis.core.RedisCallback;
import org.springframework.test.util.ReflectionTestUtils;
import org.springframework.util.FileSystemUtils;

/** The Unix socket by which Jedis reaches its proxy, and when it takes TCP. */
class JedisHopTest extends WithRedis {
  /** Far more than a socket's buffer holds. */
  private static final String LARGE = "0123456789".repeat(800_000);

  @TempDir Path folder;

  private App app(String properties) {
    return App.on(server.port(), "jedis", "redonce.unpack-folder=" + folder + " " + properties);
  }

  /** By the address that the proxy has for the connection. */
  private static boolean isOnUnixSocket(App app) {
    RedisCallback<Object> info = connection -> connection.execute("CLIENT", bytes("INFO"));
    return new String((byte[]) app.redis().execute(info), UTF_8).contains(".sock");
  }

  private static byte[] bytes(String text) {
    return text.getBytes(UTF_8);
  }

  private List<Path> sockets() throws IOException {
    try (Stream<Path> files = Files.walk(folder)) {
      return files.filter(it -> it.toString().endsWith(".sock")).toList();
    }
  }

  private static boolean waitsOnSocket(Thread thread) {
    return Stream.of(thread.getStackTrace()).anyMatch(it -> it.getMethodName().equals("doSelect"));
  }

  private static void restartProxy(App app) {
    App.killProxy();
    App.eventually(() -> app.increment("warm") > 0);
  }

  @Test
  void itUsesTheSocketAfterRestartTooAndLeavesNoFile() throws IOException {
    try (App app = app("~.timeout=60s ~.database=3 ~.jedis.pool.min-idle=2")) {
      assertThat(isOnUnixSocket(app)).isTrue();
      assertThat(app.increment("tally")).isEqualTo(1);
      String keyspace = direct(redis -> redis.info("keyspace"));
      assertThat(keyspace).contains("db3:");

      restartProxy(app);

      assertThat(isOnUnixSocket(app)).isTrue();
      assertThat(sockets()).hasSize(1);
    }
    assertThat(sockets()).isEmpty();
  }

  @Test
  void socketNeedsThePassword() throws IOException {
    try (App app = app("~.timeout=60s");
        SocketChannel other = SocketChannel.open(UnixDomainSocketAddress.of(sockets().get(0)))) {
      app.increment("tally");
      other.write(ByteBuffer.wrap(bytes("GET tally\r\n")));

      assertThat(Channels.newInputStream(other).readNBytes(7)).isEqualTo(bytes("-NOAUTH"));
    }
  }

  @Test
  void itTakesTcpWhereNoSocketCanBeMade() throws IOException {
    Path tooLong = folder.resolve("long".repeat(30));
    Path noFolder = Files.createFile(folder.resolve("file"));
    for (Path parent : List.of(tooLong, noFolder)) {
      try (App app = App.on(server.port(), "jedis", "redonce.unpack-folder=" + parent)) {
        assertThat(isOnUnixSocket(app)).isFalse();
      }
    }
  }

  @Test
  void folderThatIsTakenAwayFailsNoCallAndNoRestart() throws IOException {
    // With no idle connection, each call makes its own.
    try (App app = app("~.timeout=60s ~.jedis.pool.max-idle=0")) {
      FileSystemUtils.deleteRecursively(folder);
      assertThat(isOnUnixSocket(app)).isFalse();

      Files.createFile(folder);
      restartProxy(app);
      assertThat(isOnUnixSocket(app)).isFalse();

      Files.delete(folder);
      restartProxy(app);
      assertThat(isOnUnixSocket(app)).isTrue();
    }
  }

  @Test
  void connectionsThatAreClosedLeaveNoDescriptors() {
    var system = (UnixOperatingSystemMXBean) ManagementFactory.getOperatingSystemMXBean();
    try (App app = app("~.timeout=60s ~.jedis.pool.max-idle=0")) {
      assertThat(isOnUnixSocket(app)).isTrue();
      long before = system.getOpenFileDescriptorCount();
      for (int call = 0; call < 200; call++) {
        app.increment("tally");
      }
      assertThat(system.getOpenFileDescriptorCount()).isLessThan(before + 100);
    }
  }

  @Test
  void interruptCostsNoReplyAndIsKept() throws Exception {
    try (App app = app("~.timeout=60s")) {
      assertThat(isOnUnixSocket(app)).isTrue();
      var pop =
          new FutureTask<>(
              () ->
                  app.redis().opsForList().leftPop("jobs", Duration.ofSeconds(50))
                      + Thread.currentThread().isInterrupted());
      Thread worker = new Thread(pop);
      worker.start();
      App.eventually(() -> waitsOnSocket(worker));

      worker.interrupt();
      App.eventually(() -> !worker.isInterrupted());
      direct(redis -> redis.rpush("jobs", "job, interrupted: "));

      assertThat(pop.get()).isEqualTo("job, interrupted: true");
    }
  }

  @Test
  void largeValuesAndLongPipelinesPass() {
    try (App app = app("~.timeout=60s")) {
      app.redis().opsForValue().set("large", LARGE);
      assertThat(LARGE.equals(app.redis().opsForValue().get("large"))).isTrue();

      // Jedis reads no reply until it has written them all.
      byte[] word = bytes("w".repeat(1000));
      RedisCallback<Object> swaps =
          connection -> {
            for (int count = 0; count < 20_000; count++) {
              connection.stringCommands().getSet(bytes("word"), word);
            }
            return null;
          };
      assertThat(app.redis().executePipelined(swaps).size()).isEqualTo(20_000);
    }
  }

  @Test
  void callsToFrozenProxyEndInTimeAndLaterOnesGetTheirOwnReplies() throws Exception {
    try (App app = app("~.timeout=500ms")) {
      App.eventually(() -> isOnUnixSocket(app));
      whileProxyIsFrozen(
          () ->
              assertThatThrownBy(() -> app.redis().opsForValue().set("large", LARGE))
                  .isInstanceOf(UnknownOutcomeException.class)
                  .hasMessageContaining("Write timed out"));
      App.eventually(() -> isOnUnixSocket(app));
      whileProxyIsFrozen(
          () ->
              assertThatThrownBy(() -> app.redis().opsForValue().get("tally"))
                  .isInstanceOf(NotExecutedException.class)
                  .hasMessageContaining("Read timed out"));

      App.eventually(() -> isOnUnixSocket(app));
      assertThat(stored("large")).isNull();
    }
  }

  private static void whileProxyIsFrozen(Runnable check) throws Exception {
    long proxy = App.proxy().pid();
    App.signal("STOP", proxy);
    try {
      check.run();
    } finally {
      App.signal("CONT", proxy);
    }
  }

  @Test
  void virtualThreadsGetTcp() throws Exception {
    assumeTrue(Runtime.version().feature() >= 21);
    try (App app = app("~.timeout=60s")) {
      assertThat(isOnUnixSocket(app)).isTrue();
      var call = new FutureTask<>(() -> isOnUnixSocket(app));

      Thread.class.getMethod("startVirtualThread", Runnable.class).invoke(null, call);

      assertThat(call.get()).isFalse();
    }
  }

  /** The starter's socket, and the end that a proxy would have. */
  private record Ends(Socket ours, SocketChannel peer) implements AutoCloseable {
    @Override
    public void close() throws IOException {
      ours.close();
      peer.close();
    }
  }

  private Ends connect(int timeoutMillis) throws Exception {
    var address = UnixDomainSocketAddress.of(folder.resolve("peer"));
    try (var listener = ServerSocketChannel.open(StandardProtocolFamily.UNIX).bind(address)) {
      Class<?> type = Class.forName("io.redonce.spring.jedis.UnixSocket");
      Socket ours = ReflectionTestUtils.invokeMethod(type, "open", address, timeoutMillis);
      return new Ends(ours, listener.accept());
    }
  }

  @Test
  void nothingIsSentAfterWriteHasTimedOut() throws Exception {
    try (Ends ends = connect(100)) {
      var output = ends.ours().getOutputStream();
      assertThatThrownBy(() -> output.write(bytes(LARGE)))
          .isInstanceOf(SocketTimeoutException.class);

      byte[] sent = Channels.newInputStream(ends.peer()).readAllBytes();

      assertThat(LARGE.startsWith(new String(sent, UTF_8))).isTrue();
      assertThatThrownBy(() -> output.write(bytes(LARGE))).isInstanceOf(IOException.class);
      assertThat(ends.ours().isClosed()).isFalse();
    }
  }

  @Test
  void writeOutlastsItsTimeoutOnceThePeerHasBegunToAnswer() throws Exception {
    try (Ends ends = connect(10)) {
      ends.peer().write(ByteBuffer.wrap(bytes("+OK")));
      FutureTask<?> write = writeLarge(ends);
      new Thread(write).start();

      assertThatThrownBy(() -> write.get(200, TimeUnit.MILLISECONDS))
          .isInstanceOf(TimeoutException.class);
      byte[] sent = Channels.newInputStream(ends.peer()).readNBytes(LARGE.length());

      write.get();
      assertThat(LARGE.equals(new String(sent, UTF_8))).isTrue();
    }
  }

  private static FutureTask<?> writeLarge(Ends ends) {
    return new FutureTask<>(
        () -> {
          ends.ours().getOutputStream().write(bytes(LARGE));
          return null;
        });
  }

  @Test
  void closeWakesReaderAndWriterThatHaveNoTimeout() throws Exception {
    try (Ends ends = connect(0)) {
      var read = new FutureTask<>(() -> ends.ours().getInputStream().read());
      FutureTask<?> write = writeLarge(ends);
      for (FutureTask<?> task : List.of(read, write)) {
        Thread thread = new Thread(task);
        thread.start();
        App.eventually(() -> waitsOnSocket(thread));
      }

      ends.ours().close();

      assertThatThrownBy(read::get).hasCauseInstanceOf(SocketException.class);
      assertThatThrownBy(write::get).hasCauseInstanceOf(SocketException.class);
    }
  }

  @Test
  void itSaysWhetherBytesAreThereAndLosesNoneOnInterruptedThread() throws Exception {
    try (Ends ends = connect(60_000)) {
      var input = ends.ours().getInputStream();
      assertThat(input.available()).isZero();
      ends.peer().write(ByteBuffer.wrap(bytes("push")));
      ends.peer().shutdownOutput();
      Thread.currentThread().interrupt();

      ends.ours().getOutputStream().write(bytes("ping"));
      assertThat(input.available()).isPositive();
      assertThat(input.available()).isPositive();
      assertThat(input.readAllBytes()).isEqualTo(bytes("push"));
      assertThat(Thread.interrupted()).isTrue();
    }
  }
}
