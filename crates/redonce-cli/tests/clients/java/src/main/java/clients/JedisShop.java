package clients;

import static clients.Cues.losing;
import static org.assertj.core.api.Assertions.assertThat;

import java.util.List;
import java.util.Map;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.LinkedBlockingQueue;
import redis.clients.jedis.AbstractTransaction;
import redis.clients.jedis.JedisPubSub;
import redis.clients.jedis.Pipeline;
import redis.clients.jedis.RedisClient;
import redis.clients.jedis.params.SetParams;

/** Jedis's features, each with a lost reply. */
record JedisShop(RedisClient client) {
  void run() throws Exception {
    commands();
    pipeline();
    transactions();
    script();
    blockingPop();
    messages();
    Sale.sellOut(() -> client.decr("stock"));
  }

  private void commands() throws Exception {
    Map<String, String> kettle = Map.of("name", "kettle", "cents", "1999");
    assertThat(losing("product", () -> client.hset("product", kettle))).isEqualTo(2);
    assertThat(client.hgetAll("product")).isEqualTo(kettle);

    SetParams lease = SetParams.setParams().nx().px(600_000);
    assertThat(losing("owner", () -> client.set("owner", "me", lease))).isEqualTo("OK");
    assertThat(client.set("owner", "you", lease)).isNull();
  }

  private void pipeline() throws Exception {
    List<Object> replies =
        losing(
            "piped",
            () -> {
              try (Pipeline pipeline = client.pipelined()) {
                pipeline.incr("piped");
                pipeline.zincrby("ranks", 1.5, "kettle");
                pipeline.get("piped");
                return pipeline.syncAndReturnAll();
              }
            });
    assertThat(replies).containsExactly(1L, 1.5, "1");
  }

  private void transactions() throws Exception {
    try (AbstractTransaction transaction = client.multi()) {
      List<Object> replies =
          losing(
              "balance",
              () -> {
                transaction.incrBy("balance", 10);
                transaction.get("balance");
                return transaction.exec();
              });
      assertThat(replies).containsExactly(10L, "10");
    }
    assertThat(losing("5000000", () -> addWatching(() -> {}))).containsExactly(5_000_010L);
    assertThat(addWatching(() -> client.incr("balance"))).isNull();
    assertThat(client.get("balance")).isEqualTo("5000011");
  }

  private List<Object> addWatching(Runnable meanwhile) {
    try (AbstractTransaction transaction = client.transaction(false)) {
      transaction.watch("balance");
      meanwhile.run();
      transaction.multi();
      transaction.incrBy("balance", 5_000_000);
      return transaction.exec();
    }
  }

  private void script() throws Exception {
    String hash = client.scriptLoad("return redis.call('incrby', KEYS[1], ARGV[1])");
    assertThat(losing("scripted", () -> client.evalsha(hash, 1, "scripted", "7"))).isEqualTo(7L);
  }

  private void blockingPop() throws Exception {
    client.rpush("jobs", "one", "two");
    assertThat(losing("jobs", () -> client.blpop(60, "jobs"))).containsExactly("jobs", "one");
    assertThat(client.lrange("jobs", 0, -1)).containsExactly("two");

    var popped = CompletableFuture.supplyAsync(() -> client.blpop(60, "later"));
    Cues.awaitWorker();
    assertThat(losing("three", () -> client.rpush("later", "three"))).isEqualTo(1);
    assertThat(popped.get()).containsExactly("later", "three");
  }

  private void messages() throws Exception {
    BlockingQueue<String> heard = new LinkedBlockingQueue<>();
    JedisPubSub subscriber =
        new JedisPubSub() {
          @Override
          public void onSubscribe(String channel, int count) {
            heard.add("subscribed");
          }

          @Override
          public void onMessage(String channel, String message) {
            heard.add(message);
          }
        };
    Thread listening = new Thread(() -> client.subscribe(subscriber, "news"));
    listening.start();
    assertThat(heard.take()).isEqualTo("subscribed");
    losing("first", () -> client.publish("news", "first"));
    client.publish("news", "second");
    assertThat(List.of(heard.take(), heard.take())).containsExactly("first", "second");
    subscriber.unsubscribe();
    listening.join();
  }
}
