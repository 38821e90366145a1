package clients;

import static clients.Cues.lose;
import static org.assertj.core.api.Assertions.assertThat;

import org.redisson.Redisson;
import org.redisson.api.RLock;
import org.redisson.api.RedissonClient;
import org.redisson.client.RedisTimeoutException;
import org.redisson.config.Config;

/** Redisson's reentrant lock, which counts each time that its script runs. */
final class RedissonLocks {
  private RedissonLocks() {}

  /** Reports how often the lock is held after one {@code lock}, and after one {@code unlock}. */
  static void lockAndUnlockOnce(Config config) throws Exception {
    RLock lock = Redisson.create(config).getLock("checkout");
    // So that the server knows the scripts, and the reply that is lost is no NOSCRIPT.
    lock.lock();
    lock.unlock();

    try {
      lose("checkout", lock::lock);
    } catch (RedisTimeoutException failure) {
      // A caller whose lock() has failed does not unlock.
      Cues.report("failed, held " + lock.getHoldCount());
      return;
    }
    Cues.report("locked, held " + lock.getHoldCount());
    lose("checkout", lock::unlock);
    Cues.report("unlocked, held " + lock.getHoldCount());
  }

  /** Holds a lock beyond its first lease, while the reply to each renewal is lost. */
  static void outliveLostRenewals(Config config) throws Exception {
    RedissonClient client = Redisson.create(config.setLockWatchdogTimeout(9000));
    RLock lock = client.getLock("checkout");
    lock.lock();
    // The watchdog renews three times in a lease, and names the owner each time.
    for (int renewal = 0; renewal < 4; renewal++) {
      lose(client.getId(), () -> {});
    }
    assertThat(lock.getHoldCount()).isEqualTo(1);
    lock.unlock();
    assertThat(lock.isLocked()).isFalse();
  }
}
