package clients;

import static clients.Cues.losing;
import static org.assertj.core.api.Assertions.assertThat;

import io.lettuce.core.KeyValue;
import io.lettuce.core.RedisClient;
import io.lettuce.core.ScriptOutputType;
import io.lettuce.core.SetArgs;
import io.lettuce.core.TransactionResult;
import io.lettuce.core.api.StatefulRedisConnection;
import io.lettuce.core.api.sync.RedisCommands;
import io.lettuce.core.pubsub.RedisPubSubAdapter;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;

/** Lettuce's features, each with a lost reply. */
final class LettuceShop {
  private final RedisClient client;
  private final RedisCommands<String, String> shared;

  /** For what must have a connection to itself: manual flushes, transactions and blocking. */
  private final StatefulRedisConnection<String, String> own;

  LettuceShop(RedisClient client) {
    this.client = client;
    shared = client.connect().sync();
    own = client.connect();
  }

  void run() throws Exception {
    commands();
    pipeline();
    transactions();
    script();
    blockingPop();
    messages();
    Sale.sellOut(() -> shared.decr("stock"));
  }

  private void commands() throws Exception {
    Map<String, String> kettle = Map.of("name", "kettle", "cents", "1999");
    assertThat(losing("product", () -> shared.hset("product", kettle))).isEqualTo(2);
    assertThat(shared.hgetall("product")).isEqualTo(kettle);

    SetArgs lease = SetArgs.Builder.nx().px(600_000);
    assertThat(losing("owner", () -> shared.set("owner", "me", lease))).isEqualTo("OK");
    assertThat(shared.set("owner", "you", lease)).isNull();
  }

  private void pipeline() throws Exception {
    own.setAutoFlushCommands(false);
    var count = own.async().incr("piped");
    var score = own.async().zincrby("ranks", 1.5, "kettle");
    var read = own.async().get("piped");
    List<Object> replies =
        losing(
            "piped",
            () -> {
              own.flushCommands();
              return List.of(count.get(), score.get(), read.get());
            });
    own.setAutoFlushCommands(true);
    assertThat(replies).containsExactly(1L, 1.5, "1");
  }

  private void transactions() throws Exception {
    TransactionResult replies =
        losing(
            "balance",
            () -> {
              own.sync().multi();
              own.sync().incrby("balance", 10);
              own.sync().get("balance");
              return own.sync().exec();
            });
    assertThat(replies).containsExactly(10L, "10");
    assertThat(losing("5000000", () -> addWatching(() -> {}))).containsExactly(5_000_010L);
    assertThat(addWatching(() -> shared.incr("balance")).wasDiscarded()).isTrue();
    assertThat(shared.get("balance")).isEqualTo("5000011");
  }

  private TransactionResult addWatching(Runnable meanwhile) {
    own.sync().watch("balance");
    meanwhile.run();
    own.sync().multi();
    own.sync().incrby("balance", 5_000_000);
    return own.sync().exec();
  }

  private void script() throws Exception {
    String hash = shared.scriptLoad("return redis.call('incrby', KEYS[1], ARGV[1])");
    String[] keys = {"scripted"};
    Long sum = losing("scripted", () -> shared.evalsha(hash, ScriptOutputType.INTEGER, keys, "7"));
    assertThat(sum).isEqualTo(7);
  }

  private void blockingPop() throws Exception {
    own.setTimeout(Duration.ofSeconds(65));
    shared.rpush("jobs", "one", "two");
    assertThat(losing("jobs", () -> own.sync().blpop(60, "jobs").getValue())).isEqualTo("one");
    assertThat(shared.lrange("jobs", 0, -1)).containsExactly("two");

    var popped = own.async().blpop(60, "later");
    Cues.awaitWorker();
    assertThat(losing("three", () -> shared.rpush("later", "three"))).isEqualTo(1);
    assertThat(popped.get()).isEqualTo(KeyValue.just("later", "three"));
  }

  private void messages() throws Exception {
    BlockingQueue<String> heard = new LinkedBlockingQueue<>();
    try (var subscriber = client.connectPubSub()) {
      subscriber.addListener(
          new RedisPubSubAdapter<>() {
            @Override
            public void message(String channel, String message) {
              heard.add(message);
            }
          });
      subscriber.sync().subscribe("news");
      losing("first", () -> shared.publish("news", "first"));
      shared.publish("news", "second");
      assertThat(List.of(heard.take(), heard.take())).containsExactly("first", "second");
    }
  }
}
