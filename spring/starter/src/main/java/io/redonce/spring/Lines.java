package io.redonce.spring;

import java.time.Duration;
import java.util.Arrays;
import java.util.Deque;
import java.util.concurrent.ConcurrentLinkedDeque;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import java.util.function.Supplier;

/**
 * Connections for the starter's own commands. On the application's shared connection they would
 * wait behind whatever an outage holds up, and from its pool they would take room.
 */
final class Lines {
  private static final int MOST = 64;

  private final Supplier<Line> opener;
  private final Duration patience;
  private final Semaphore room = new Semaphore(MOST, true);
  private final Deque<Line> idle = new ConcurrentLinkedDeque<>();

  /** A caller waits for a free line for as long as {@code patience}. */
  Lines(Supplier<Line> opener, Duration patience) {
    this.opener = opener;
    this.patience = patience;
  }

  /** Runs the command that the first word names. */
  Object call(Object... words) {
    byte[][] arguments = Arrays.stream(words).skip(1).map(Words::bytes).toArray(byte[][]::new);
    awaitRoom();
    try {
      Line line = take();
      try {
        return line.call((String) words[0], arguments);
      } finally {
        giveBack(line);
      }
    } finally {
      room.release();
    }
  }

  void closeIdle() {
    for (Line line = idle.poll(); line != null; line = idle.poll()) {
      line.close();
    }
  }

  private void awaitRoom() {
    try {
      if (!room.tryAcquire(patience.toMillis(), TimeUnit.MILLISECONDS)) {
        throw new NotExecutedException("all " + MOST + " connections to the proxy are busy", null);
      }
    } catch (InterruptedException interruption) {
      Thread.currentThread().interrupt();
      throw Outcomes.unsent(interruption);
    }
  }

  private Line take() {
    Line line = idle.poll();
    try {
      return line == null ? opener.get() : line;
    } catch (RuntimeException failure) {
      throw Outcomes.unsent(failure);
    }
  }

  private void giveBack(Line line) {
    if (line.isUsable()) {
      idle.push(line);
    } else {
      // What broke one has most likely broken all, and each would fail a call to show it.
      line.close();
      closeIdle();
    }
  }
}
