package io.redonce.spring.route;

import java.time.Duration;
import java.util.Map;
import javax.net.ssl.KeyManager;
import javax.net.ssl.TrustManager;
import org.springframework.data.redis.connection.RedisConfiguration;

/** A Redis client as the application set it up. */
public interface Origin {
  /** Where its server is. */
  RedisConfiguration server();

  /** Whether it speaks TLS to that server. */
  boolean usesTls();

  /** Whether it prefers anything but the primary for reads. */
  boolean readsFromReplicas();

  /** The most that the application lets a command take, or zero for no limit. */
  Duration timeout();

  /** What a child proxy could not do in its place, or null. */
  String obstacle();

  /** What it trusts, or null for Spring's SSL bundle or else the JVM's trust store. */
  default TrustManager[] trustManagers() {
    return null;
  }

  /** Its client certificate, or null for that of Spring's SSL bundle or else none. */
  default KeyManager[] keyManagers() {
    return null;
  }

  /** Further keys for the listener of its child proxy. */
  default Map<String, Object> listener() {
    return Map.of();
  }

  /** Whether its child proxy is to listen on a Unix socket too. */
  default boolean prefersUnixSocket() {
    return false;
  }

  /** Who it is just now. That is asked for each new connection to a proxy that runs already. */
  default RedisConfiguration.WithPassword login() {
    return (RedisConfiguration.WithPassword) server();
  }
}
