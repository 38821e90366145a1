package io.redonce.spring;

import java.time.Duration;
import org.springframework.data.redis.connection.RedisConfiguration;

/** A connection factory as the application made it. */
interface Origin {
  /** Where its server is. */
  RedisConfiguration server();

  boolean usesTls();

  boolean readsFromReplicas();

  /** The most that the application lets a command take, or zero for no limit. */
  Duration timeout();

  /** What a child proxy could not do in its place, or null. */
  String obstacle();

  /** Stops it, and gives a factory with its options that takes {@code hop} instead. */
  Rerouted reroute(Hop hop);
}
