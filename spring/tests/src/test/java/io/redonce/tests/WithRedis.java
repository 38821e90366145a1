package io.redonce.tests;

import io.redonce.demo.RedisServer;
import io.redonce.demo.Relay;
import java.io.IOException;
import java.util.function.Function;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import redis.clients.jedis.Jedis;

/** Gives each test a server, and a relay in front of it. */
abstract class WithRedis {
  RedisServer server;
  Relay relay;

  @BeforeEach
  void startRedis() throws IOException {
    server = new RedisServer();
    relay = new Relay(server.port());
  }

  @AfterEach
  void stopRedis() throws IOException {
    relay.close();
    server.close();
  }

  /** Asks the server itself. */
  <T> T direct(Function<Jedis, T> question) {
    try (Jedis jedis = new Jedis("127.0.0.1", server.port(), 30_000)) {
      return question.apply(jedis);
    }
  }

  String stored(String key) {
    return direct(redis -> redis.get(key));
  }
}
