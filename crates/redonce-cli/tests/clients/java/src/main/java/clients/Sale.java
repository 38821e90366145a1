package clients;

import static org.assertj.core.api.Assertions.assertThat;

import java.util.Collections;
import java.util.TreeSet;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;

/** A flash sale, during which the test cuts requests and replies at random. */
final class Sale {
  private static final int STOCK = 2000;
  private static final int BUYERS = 20;

  private Sale() {}

  /** Sells all the stock, and checks that no two buyers got the same reply. */
  static void sellOut(Callable<Long> decrement) throws Exception {
    ExecutorService buyers = Executors.newFixedThreadPool(BUYERS);
    TreeSet<Long> left = new TreeSet<>();
    for (Future<Long> order : buyers.invokeAll(Collections.nCopies(STOCK, decrement))) {
      left.add(order.get());
    }
    buyers.shutdown();
    assertThat(left).hasSize(STOCK).startsWith(0L).endsWith(STOCK - 1L);
  }
}
