package io.redonce.spring.child;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.redonce.spring.settings.Toml;
import io.redonce.spring.start.StartFailure;
import java.io.BufferedReader;
import java.io.IOException;
import java.net.UnixDomainSocketAddress;
import java.nio.file.Path;
import java.util.List;
import java.util.Optional;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.commons.logging.Log;
import org.apache.commons.logging.LogFactory;
import org.springframework.data.redis.connection.RedisStandaloneConfiguration;

/** A proxy that this process starts, starts again when it dies, and takes along when it ends. */
public final class ChildProxy implements AutoCloseable {
  private static final Log log = LogFactory.getLog(ChildProxy.class);
  private static final long PATIENCE_SECONDS = 30;

  /** Places in the list of listeners that none of the application's can have. */
  private static final int TCP_LISTENER = -1;

  private static final int UNIX_LISTENER = -2;

  private final Program program;
  private final Toml settings;
  private final Optional<Path> socketParent;
  private final ReservedPort port;

  /** The proxy has the application's credentials, and lends them only to who knows this. */
  private final String password = UUID.randomUUID().toString();

  private final CompletableFuture<Void> firstStart = new CompletableFuture<>();
  private final CountDownLatch closing = new CountDownLatch(1);
  private final Thread keeper = new Thread(this::keepRunning, "redonce-proxy");
  private final AtomicLong restarts = new AtomicLong();
  private volatile Runnable onExit = () -> {};
  private volatile Process process;
  private volatile Optional<SocketFile> socket = Optional.empty();

  private ChildProxy(Program program, Toml settings, Optional<Path> socketParent)
      throws IOException {
    this.program = program;
    this.settings = settings;
    this.socketParent = socketParent;
    port = new ReservedPort();
    settings.offer("proxy.reuse_port", port.isShared());
    addListener(TCP_LISTENER, ReservedPort.HOST + ":" + port.number());
  }

  private void addListener(int place, String address) {
    settings.offer(List.of("proxy", "listeners", place, "listen"), address);
    settings.offer(List.of("proxy", "listeners", place, "lend_credentials"), true);
    settings.offer(List.of("proxy", "listeners", place, "password"), password);
    // Spring's own pipelines send a script's source, so none of them minds.
    settings.offer(List.of("proxy", "listeners", place, "multiplexed"), true);
  }

  /**
   * Returns when it listens. It adds its listeners to {@code settings}, and changes them again for
   * each restart.
   *
   * @param socketParent below which it is to listen on a Unix socket too, if it can
   */
  public static ChildProxy start(Program program, Toml settings, Optional<Path> socketParent) {
    ChildProxy child = null;
    try {
      child = new ChildProxy(program, settings, socketParent);
      child.keeper.setDaemon(true);
      child.keeper.start();
      child.firstStart.get(PATIENCE_SECONDS, TimeUnit.SECONDS);
      return child;
    } catch (ExecutionException failure) {
      throw abandon(child, failure.getCause().getMessage(), failure.getCause());
    } catch (TimeoutException failure) {
      throw abandon(child, "it was not ready after " + PATIENCE_SECONDS + " s", failure);
    } catch (IOException | UnsupportedOperationException failure) {
      throw abandon(child, failure.getMessage(), failure);
    } catch (InterruptedException interruption) {
      Thread.currentThread().interrupt();
      throw abandon(child, "the wait for it was interrupted", interruption);
    }
  }

  private static StartFailure abandon(ChildProxy child, String reason, Throwable cause) {
    if (child != null) {
      child.close();
    }
    return new StartFailure(
        "The redonce proxy did not start: " + reason,
        "A key that it names stands under redonce.* or spring.data.redis.*. The program must be of"
            + " the starter's version. redonce.program gives its path, and"
            + " redonce.enabled=false connects directly.",
        cause);
  }

  /** Its address and password. */
  public RedisStandaloneConfiguration address() {
    var address = new RedisStandaloneConfiguration(ReservedPort.HOST, port.number());
    address.setPassword(password);
    return address;
  }

  /** Its Unix socket, which takes the same password. Each restart has a new one, or none. */
  public Optional<UnixDomainSocketAddress> unixAddress() {
    return socket.flatMap(SocketFile::address);
  }

  /** Of the process that was started last. */
  public long pid() {
    return process.pid();
  }

  /** How often it has died. */
  public long restarts() {
    return restarts.get();
  }

  /** Has {@code action} run after each end of the process, before the next start. */
  public void onExit(Runnable action) {
    onExit = action;
  }

  private void keepRunning() {
    long pause = 0;
    try {
      while (!closing.await(pause, TimeUnit.MILLISECONDS)) {
        final long began = System.nanoTime();
        String ending = runOnce();
        if (firstStart.completeExceptionally(new IOException(ending)) || closing.getCount() == 0) {
          return;
        }
        log.error("The redonce proxy has ended, and is started again: " + ending);
        restarts.incrementAndGet();
        onExit.run();
        // One that can't stay up must not take a processor.
        boolean wasBrief = System.nanoTime() - began < TimeUnit.SECONDS.toNanos(1);
        pause = wasBrief ? Math.min(2 * pause + 20, 1000) : 0;
      }
    } catch (InterruptedException interruption) {
      log.error("The redonce proxy is no longer looked after", interruption);
    }
  }

  /** Runs the proxy until it ends, and says why it did. */
  private String runOnce() throws InterruptedException {
    var command = new ProcessBuilder("redonce", "proxy", "--attached").redirectErrorStream(true);
    command.environment().put("RUST_LOG", ProxyLog.level());
    ProxyLog said = new ProxyLog();
    try {
      process = program.start(command);
      placeSocket();
      // It binds only once it has its settings.
      port.lend();
      // The pipe stays open: the proxy stops when it closes, as it does after kill -9 too.
      giveSettings();
      try (BufferedReader lines = process.inputReader(UTF_8)) {
        for (String line = lines.readLine(); line != null; line = lines.readLine()) {
          if (line.equals("ready")) {
            firstStart.complete(null);
          } else {
            said.pass(line);
          }
        }
      }
      return "exit code " + process.waitFor() + said.complaint();
    } catch (IOException failure) {
      return failure.getMessage();
    } finally {
      port.takeBack();
      socket.ifPresent(SocketFile::delete);
    }
  }

  /** Anew for each start, which a folder that has gone since the last must not fail. */
  private void placeSocket() {
    socket = socketParent.flatMap(SocketFile::below);
    settings.remove("proxy.listeners", UNIX_LISTENER);
    socket.ifPresent(it -> addListener(UNIX_LISTENER, "unix:" + it.path()));
  }

  private void giveSettings() {
    try {
      process.getOutputStream().write((settings.text() + "\0").getBytes(UTF_8));
      process.getOutputStream().flush();
      if (closing.getCount() == 0) {
        process.getOutputStream().close();
      }
    } catch (IOException failure) {
      log.debug("The proxy did not read its settings. Its own words say why", failure);
    }
  }

  /** Lets it answer what it has, and delete its ledgers. */
  @Override
  public void close() {
    closing.countDown();
    Process last = process;
    try (port) {
      if (last != null && firstStart.isDone()) {
        last.getOutputStream().close();
        keeper.join(TimeUnit.SECONDS.toMillis(PATIENCE_SECONDS));
      }
    } catch (IOException failure) {
      log.debug("The proxy had ended already", failure);
    } catch (InterruptedException interruption) {
      Thread.currentThread().interrupt();
    } finally {
      if (last != null) {
        last.destroyForcibly();
      }
    }
  }
}
