package io.redonce.demo;

import static java.nio.charset.StandardCharsets.ISO_8859_1;

import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.util.Random;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.Predicate;

/**
 * A network that breaks: it delivers a request, and closes the connection in place of the reply.
 */
public final class Relay implements AutoCloseable {
  private static final InetAddress LOOPBACK = InetAddress.getLoopbackAddress();

  private final ServerSocket listener = new ServerSocket(0, 1024, LOOPBACK);
  private final AtomicInteger cuts = new AtomicInteger();
  private volatile Predicate<String> losesItsReply = request -> false;

  interface Work {
    void run() throws IOException;
  }

  /** Starts one in front of a loopback port. */
  public Relay(int server) throws IOException {
    inBackground(
        () -> {
          while (true) {
            Socket client = listener.accept();
            inBackground(() -> serve(client, server));
          }
        });
  }

  /** Where it listens. */
  public int port() {
    return listener.getLocalPort();
  }

  /** From now on, cuts this share of the replies to requests that hold {@code text}. */
  public void cutReplies(String text, double share) {
    Random random = new Random(1);
    losesItsReply = request -> request.contains(text) && random.nextDouble() < share;
  }

  /** Cuts the reply to the next request that holds {@code text}, and no other. */
  public void cutNextReply(String text) {
    AtomicBoolean due = new AtomicBoolean(true);
    losesItsReply = request -> request.contains(text) && due.getAndSet(false);
  }

  /** How many replies it has cut. */
  public int cuts() {
    return cuts.get();
  }

  private void serve(Socket client, int port) throws IOException {
    try (client;
        Socket server = new Socket(LOOPBACK, port)) {
      AtomicBoolean doomed = new AtomicBoolean();
      Predicate<String> note =
          request -> {
            if (losesItsReply.test(request)) {
              doomed.set(true);
            }
            return true;
          };
      inBackground(() -> copy(client, server, note));
      copy(server, client, reply -> passes(doomed.get()));
    }
  }

  private boolean passes(boolean isDoomed) {
    cuts.addAndGet(isDoomed ? 1 : 0);
    return !isDoomed;
  }

  /** Copies for as long as each chunk {@code passes}. */
  private static void copy(Socket from, Socket to, Predicate<String> passes) throws IOException {
    try (to) {
      to.setTcpNoDelay(true);
      byte[] chunk = new byte[65_536];
      int length = from.getInputStream().read(chunk);
      while (length > 0 && passes.test(new String(chunk, 0, length, ISO_8859_1))) {
        to.getOutputStream().write(chunk, 0, length);
        length = from.getInputStream().read(chunk);
      }
    }
  }

  static void inBackground(Work work) {
    Thread thread =
        new Thread(
            () -> {
              try {
                work.run();
              } catch (IOException closed) {
                // That is how all such work ends.
              }
            });
    thread.setDaemon(true);
    thread.start();
  }

  @Override
  public void close() throws IOException {
    listener.close();
  }
}
