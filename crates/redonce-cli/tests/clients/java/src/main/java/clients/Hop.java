package clients;

import io.lettuce.core.RedisFuture;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.stream.Stream;
import org.redisson.Redisson;
import org.redisson.api.RBatch;
import org.redisson.api.RTransaction;
import org.redisson.api.RedissonClient;
import org.redisson.client.codec.StringCodec;
import org.redisson.config.Config;
import redis.clients.jedis.Pipeline;

/** Writes that have run and are unanswered when the hop to the proxy is cut. */
final class Hop {
  private static final int PIPELINED = 10;

  private Hop() {}

  static void cut(redis.clients.jedis.RedisClient client) throws Exception {
    Cues.Action pipeline =
        () -> {
          try (Pipeline writes = client.pipelined()) {
            for (int write = 0; write < PIPELINED; write++) {
              writes.incr("many");
            }
            writes.sync();
          }
        };
    cut(() -> client.incr("single"), pipeline, client::ping);
  }

  static void cut(io.lettuce.core.RedisClient client) throws Exception {
    var connection = client.connect();
    // None waits for another's reply, as with threads that share the connection.
    Cues.Action pipeline =
        () -> {
          List<RedisFuture<Long>> writes =
              Stream.generate(() -> connection.async().incr("many")).limit(PIPELINED).toList();
          CompletableFuture.allOf(
                  writes.stream()
                      .map(RedisFuture::toCompletableFuture)
                      .toArray(CompletableFuture<?>[]::new))
              .get();
        };
    cut(() -> connection.sync().incr("single"), pipeline, connection.sync()::ping);
  }

  static void cut(Config config) throws Exception {
    RedissonClient client = Redisson.create(config);
    Cues.Action pipeline =
        () -> {
          RBatch batch = client.createBatch();
          for (int write = 0; write < PIPELINED; write++) {
            batch.getAtomicLong("many").incrementAndGetAsync();
          }
          batch.execute();
        };
    cut(client.getAtomicLong("single")::incrementAndGet, pipeline, client.getBucket("probe")::get);
  }

  private static void cut(Cues.Action single, Cues.Action pipeline, Callable<?> read)
      throws Exception {
    Cues.cutHopAt("single", 1);
    reportAndRecover(single, read);
    Cues.cutHopAt("many", PIPELINED);
    reportAndRecover(pipeline, read);
  }

  /** The commit sets a mark, which tells the test that it has run, and adds to a total. */
  static void cutCommit(Config config) throws Exception {
    RedissonClient client = Redisson.create(config.setCodec(StringCodec.INSTANCE));
    var options = Setups.redissonTransaction().timeout(1, TimeUnit.MINUTES);
    client.getMap("totals").put("orders", "0");
    RTransaction transaction = client.createTransaction(options);
    transaction.getBucket("mark").set("1");
    transaction.getMap("totals").addAndGet("orders", 1);
    Cues.cutHopAt("mark", 1);
    reportAndRecover(transaction::commit, client.getBucket("probe")::get);
  }

  private static void reportAndRecover(Cues.Action writes, Callable<?> read) throws Exception {
    Cues.report(succeeds(writes) ? "answered" : "failed");
    // The client must reconnect by itself.
    while (!succeeds(read::call)) {
      Thread.sleep(10);
    }
  }

  private static boolean succeeds(Cues.Action action) {
    try {
      action.run();
      return true;
    } catch (Exception failure) {
      System.err.println(failure);
      return false;
    }
  }
}
