package clients;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.concurrent.Callable;

/** Asks the test that runs this program for faults. cues.rs is the other side. */
final class Cues {
  private static final BufferedReader ANSWERS =
      new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));

  private static boolean rehearsing;

  private Cues() {}

  /** A call that gives nothing back. */
  interface Action {
    void run() throws Exception;
  }

  /** Makes {@code call}, and loses Redis's reply to the first request that has {@code text}. */
  static <T> T losing(String text, Callable<T> call) throws Exception {
    cue("lose " + text);
    T result = call.call();
    cue("lost");
    return result;
  }

  /** {@link #losing}, for a call that gives nothing back. */
  static void lose(String text, Action action) throws Exception {
    cue("lose " + text);
    action.run();
    cue("lost");
  }

  /** Runs {@code action} without its faults. */
  static void rehearse(Action action) throws Exception {
    rehearsing = true;
    action.run();
    rehearsing = false;
  }

  /** Returns once a blocking pop waits in the proxy. */
  static void awaitWorker() throws IOException {
    cue("waiting");
  }

  /** Has the hop to the proxy cut when the counter at {@code key} has reached {@code count}. */
  static void cutHopAt(String key, int count) throws IOException {
    cue("cut " + key + " " + count);
  }

  /** Tells the test something that it will compare. */
  static void report(Object fact) throws IOException {
    cue("report " + fact);
  }

  private static void cue(String line) throws IOException {
    if (rehearsing) {
      return;
    }
    System.out.println(line);
    if (ANSWERS.readLine() == null) {
      throw new IOException("the test has ended");
    }
  }
}
