package clients;

import static clients.Cues.lose;
import static clients.Cues.losing;
import static org.assertj.core.api.Assertions.assertThat;

import java.time.Duration;
import java.util.List;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import org.redisson.Redisson;
import org.redisson.api.BatchOptions;
import org.redisson.api.BatchOptions.ExecutionMode;
import org.redisson.api.RBatch;
import org.redisson.api.RBlockingQueue;
import org.redisson.api.RLock;
import org.redisson.api.RMap;
import org.redisson.api.RMapCache;
import org.redisson.api.RSemaphore;
import org.redisson.api.RTopic;
import org.redisson.api.RTransaction;
import org.redisson.api.RedissonClient;
import org.redisson.config.Config;

/** Redisson's objects, each with a lost reply. */
final class RedissonShop {
  private final RedissonClient client;

  RedissonShop(Config config) {
    client = Redisson.create(config);
  }

  void run() throws Exception {
    // Redisson first sends a script's hash in vain. The replies to lose are those of its writes.
    Cues.rehearse(this::objects);
    client
        .getKeys()
        .delete(
            client
                .getKeys()
                .getKeysStream()
                .filter(key -> !key.equals("stock"))
                .toArray(String[]::new));
    objects();
    Sale.sellOut(client.getAtomicLong("stock")::decrementAndGet);
  }

  private void objects() throws Exception {
    maps();
    queue();
    semaphore();
    handOver(client.getLock("plain-lock"));
    handOver(client.getFairLock("fair-lock"));
    handOver(client.getReadWriteLock("write-lock").writeLock());
    topic();
    for (ExecutionMode mode : ExecutionMode.values()) {
      batch(mode);
    }
    transaction();
    assertThat(losing("views", () -> client.getAtomicLong("views").incrementAndGet())).isEqualTo(1);
    assertThat(losing("views", () -> client.getAtomicLong("views").compareAndSet(1, 5))).isTrue();
  }

  private void maps() throws Exception {
    // A second run of each would find the first one's value.
    RMap<String, String> product = client.getMap("product");
    assertThat(losing("product", () -> product.putIfAbsent("name", "kettle"))).isNull();
    assertThat(losing("product", () -> product.put("name", "pot"))).isEqualTo("kettle");
    assertThat(product.entrySet()).singleElement().hasToString("name=pot");

    RMapCache<String, String> offers = client.getMapCache("offers");
    assertThat(losing("offers", () -> offers.put("summer", "half", 1, TimeUnit.HOURS))).isNull();
    assertThat(offers.get("summer")).isEqualTo("half");
  }

  private void queue() throws Exception {
    RBlockingQueue<String> jobs = client.getBlockingQueue("jobs");
    lose("jobs", () -> jobs.addAll(List.of("one", "two")));
    assertThat(losing("jobs", jobs::take)).isEqualTo("one");
    assertThat(jobs.readAll()).containsExactly("two");

    RBlockingQueue<String> later = client.getBlockingQueue("later");
    var taken = later.takeAsync();
    Cues.awaitWorker();
    lose("RPUSH", () -> later.add("three"));
    assertThat(taken.get()).isEqualTo("three");
    assertThat(later.size()).isZero();
  }

  private void semaphore() throws Exception {
    RSemaphore seats = client.getSemaphore("seats");
    assertThat(losing("seats", () -> seats.trySetPermits(2))).isTrue();
    lose("seats", seats::acquire);
    assertThat(seats.availablePermits()).isEqualTo(1);
    lose("seats", seats::release);
    assertThat(seats.availablePermits()).isEqualTo(2);

    var party = seats.tryAcquireAsync(3, Duration.ofMinutes(1));
    awaitSubscriber("redisson_sc:{seats}");
    seats.release();
    assertThat(party.get()).isTrue();
    assertThat(seats.availablePermits()).isZero();
  }

  /** A second owner waits for the lock, and gets it when the first unlocks once. */
  private void handOver(RLock lock) throws Exception {
    final long rival = -1;
    lose(lock.getName(), lock::lock);
    assertThat(lock.getHoldCount()).isEqualTo(1);
    var waiting = lock.lockAsync(rival);
    assertThat(lock.isHeldByThread(rival)).isFalse();
    lose("unlock_latch", lock::unlock);
    waiting.get();
    lock.unlockAsync(rival).get();
    assertThat(lock.isLocked()).isFalse();
  }

  private void awaitSubscriber(String channel) throws InterruptedException {
    while (client.getTopic(channel).countSubscribers() == 0) {
      Thread.sleep(10);
    }
  }

  private void topic() throws Exception {
    BlockingQueue<String> heard = new LinkedBlockingQueue<>();
    RTopic news = client.getTopic("news");
    news.addListener(String.class, (channel, message) -> heard.add(message));
    losing("news", () -> news.publish("first"));
    news.publish("second");
    assertThat(List.of(heard.take(), heard.take())).containsExactly("first", "second");
    news.removeAllListeners();
  }

  private void batch(ExecutionMode mode) throws Exception {
    String name = "batched:" + mode;
    client.getAtomicLong(name).set(10);
    List<?> replies =
        losing(
            name,
            () -> {
              RBatch batch = client.createBatch(BatchOptions.defaults().executionMode(mode));
              batch.getAtomicLong(name).incrementAndGetAsync();
              batch.getAtomicLong(name).addAndGetAsync(5);
              return batch.execute().getResponses();
            });
    assertThat(replies).isEqualTo(List.of(11L, 16L));
  }

  private void transaction() throws Exception {
    var options = Setups.redissonTransaction().timeout(1, TimeUnit.MINUTES);
    RTransaction transaction = client.createTransaction(options);
    transaction.getMap("orders").put("first", "kettle");
    lose("orders", transaction::commit);
    assertThat(client.getMap("orders").get("first")).isEqualTo("kettle");
  }
}
