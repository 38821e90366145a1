package io.redonce.spring;

import io.redonce.spring.cache.Rows;
import io.redonce.spring.route.Lines;
import io.redonce.spring.route.Rerouted;
import io.redonce.spring.support.Words;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.function.Consumer;
import java.util.function.Supplier;
import org.springframework.data.redis.connection.RedisConnectionFactory;
import org.springframework.data.redis.core.RedisCallback;
import org.springframework.data.redis.core.RedisOperations;
import org.springframework.data.redis.core.SessionCallback;
import org.springframework.data.redis.core.script.RedisScript;

/**
 * Runs a write once for a request id, however often and from whichever process it is called.
 *
 * <p>A repeat gets the first answer, so after an {@link UnknownOutcomeException} call again with
 * the same id. The same id with other arguments is refused. Keys and arguments are plain text, as
 * in {@code StringRedisTemplate}, except in a {@link #transaction}.
 */
public class Redonce {
  private final Lines lines;
  private final Rows rows;

  /**
   * How many replicas its writes wait for, or null for as many as {@code redonce.replicas} says.
   */
  private final Integer replicas;

  private Redonce(Lines lines, Rows rows, Integer replicas) {
    this.lines = lines;
    this.rows = rows;
    this.replicas = replicas;
  }

  /** One for another connection factory than the primary, which has a bean. */
  public static Redonce of(RedisConnectionFactory factory) {
    if (factory instanceof Rerouted rerouted) {
      return new Redonce(rerouted.route().lines(), new Rows(rerouted.route()), null);
    }
    throw new IllegalArgumentException(
        "this connection factory does not go through redonce: it must be a bean, and not in"
            + " redonce.exclude");
  }

  /**
   * One whose calls with a request id return once that many replicas have their writes. A write
   * that they don't confirm in time is an {@link UnknownOutcomeException}.
   */
  public Redonce withReplicas(int count) {
    if (count < 0 || count > 255) {
      throw new IllegalArgumentException("the number of replicas must be from 0 to 255: " + count);
    }
    return new Redonce(lines, rows, count);
  }

  private Object call(List<Object> words) {
    List<Object> all = new ArrayList<>();
    if (replicas != null) {
      Collections.addAll(all, "REDONCE.REPLICAS", replicas);
    }
    all.addAll(words);
    return lines.call(all.toArray());
  }

  /**
   * Runs one command, such as {@code command(id, "INCRBY", "points:ann", 50)}.
   *
   * @param arguments each a {@code byte[]}, or else sent as its {@code toString()}
   * @return the reply: null, a {@code Long}, a {@code String}, or a list of these
   */
  public Object command(String requestId, String name, Object... arguments) {
    List<Object> words = new ArrayList<>(List.of("REDONCE.ONCE", requestId, name));
    Collections.addAll(words, arguments);
    return Words.asText(call(words));
  }

  /** Runs a script. Its reply is as in {@link #command}, converted to the script's result type. */
  @SuppressWarnings("unchecked")
  public <T> T script(
      String requestId, RedisScript<T> script, List<String> keys, Object... arguments) {
    List<Object> words = new ArrayList<>(List.of(script.getScriptAsString(), keys.size()));
    words.addAll(keys);
    Collections.addAll(words, arguments);
    Object reply = command(requestId, "EVAL", words.toArray());
    Class<T> type = script.getResultType();
    if (type == Boolean.class) {
      return type.cast(Long.valueOf(1).equals(reply));
    }
    return type == null ? null : (T) (type == String.class && reply != null ? "" + reply : reply);
  }

  /**
   * Runs the commands that {@code body} gives to {@code template} as one transaction, with the
   * template's serializers. As in any transaction, they return null inside the body.
   *
   * @return their replies, as {@link RedisOperations#exec()} gives them
   */
  public <K, V> List<Object> transaction(
      String requestId, RedisOperations<K, V> template, Consumer<RedisOperations<K, V>> body) {
    byte[] id = Words.bytes(requestId);
    return template.execute(
        new SessionCallback<List<Object>>() {
          @Override
          public <A, B> List<Object> execute(RedisOperations<A, B> session) {
            template.multi();
            try {
              template.execute((RedisCallback<Object>) it -> it.execute("REDONCE.ONCE", id));
              if (replicas != null) {
                byte[] count = Words.bytes(replicas.toString());
                template.execute(
                    (RedisCallback<Object>) it -> it.execute("REDONCE.REPLICAS", count));
              }
              body.accept(template);
            } catch (RuntimeException failure) {
              discard(template, failure);
              throw failure;
            }
            return execWithoutTerms(template);
          }
        });
  }

  private static void discard(RedisOperations<?, ?> template, RuntimeException failure) {
    try {
      template.discard();
    } catch (RuntimeException later) {
      failure.addSuppressed(later);
    }
  }

  /** The replies, but for those to the id and the number of replicas. */
  private List<Object> execWithoutTerms(RedisOperations<?, ?> template) {
    List<Object> replies = template.exec();
    return replies.subList(replicas == null ? 1 : 2, replies.size());
  }

  /**
   * The key's value, with the template's serializers. Of all who miss it, in any process, one runs
   * {@code loader}, and its row is stored for {@code ttl}. A null says that the row does not exist,
   * which is remembered for 30 s, or for {@code ttl} if that is less.
   */
  @SuppressWarnings("unchecked")
  public <K, V, T extends V> T getOrLoad(
      RedisOperations<K, V> template, K key, Duration ttl, Supplier<T> loader) {
    byte[] name = Rows.bytes(template.getKeySerializer(), key);
    return (T) rows.getOrLoad(name, ttl, template.getValueSerializer(), loader);
  }

  /**
   * Deletes a key of {@link #getOrLoad}. A load that has begun earlier will not store its row. In
   * an outage it waits or fails as any delete does.
   */
  public <K> void evict(RedisOperations<K, ?> template, K key) {
    rows.evict(Rows.bytes(template.getKeySerializer(), key));
  }

  /** Takes {@code amount} from the counter at {@code key}, unless there is too little. */
  public Deduction deduct(String requestId, String key, long amount) {
    return deduct(requestId, Map.of(key, amount));
  }

  /**
   * Takes each amount from the counter at its key: all of them, or none if there is too little of
   * one. A missing key counts as zero. In a cluster the keys must be in one slot.
   */
  public Deduction deduct(String requestId, Map<String, ? extends Number> amounts) {
    List<Object> words = new ArrayList<>(List.of("REDONCE.DEDUCT", requestId));
    amounts.forEach((key, amount) -> Collections.addAll(words, key, amount));
    List<?> reply = (List<?>) call(words);
    Map<String, Long> stock = new LinkedHashMap<>();
    for (int item = 1; item < reply.size(); item++) {
      stock.put((String) words.get(2 * item), (Long) reply.get(item));
    }
    return new Deduction(reply.get(0).equals(1L), Collections.unmodifiableMap(stock));
  }
}
