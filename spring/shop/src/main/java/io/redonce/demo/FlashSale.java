package io.redonce.demo;

import io.redonce.shop.Stock;
import io.redonce.spring.UnknownOutcomeException;
import java.util.Collections;
import java.util.List;
import java.util.concurrent.ExecutionException;
import org.springframework.dao.DataAccessException;
import org.springframework.dao.TransientDataAccessException;

/**
 * What 10,000 orders came to.
 *
 * @param unknown orders that ended in an error which does not say whether they ran
 * @param repeats deductions beyond one for each order, by the server's count
 */
record FlashSale(int confirmed, int unknown, int repeats) {
  private static final int ORDERS = 10_000;
  private static final int BUYERS = 16;
  private static final int TRIES = 600;

  static FlashSale run(Stock stock) throws InterruptedException, ExecutionException {
    stock.fill(ORDERS);
    List<Boolean> confirmed = Crowd.run(BUYERS, ORDERS, id -> () -> buy(stock, "order-" + id));
    return new FlashSale(
        Collections.frequency(confirmed, true),
        Collections.frequency(confirmed, false),
        stock.runs().values().stream().mapToInt(runs -> Integer.parseInt(runs) - 1).sum());
  }

  private static boolean buy(Stock stock, String order) throws InterruptedException {
    for (int tries = 1; ; tries++) {
      try {
        stock.deduct(order);
        return true;
      } catch (TransientDataAccessException mayPass) {
        // With the starter this is NotExecutedException, so to try again is safe.
        if (tries == TRIES) {
          throw mayPass;
        }
        Thread.sleep(100);
      } catch (UnknownOutcomeException rare) {
        System.err.println(order + ": " + rare.getMessage());
        return false;
      } catch (DataAccessException unknown) {
        return false;
      }
    }
  }
}
