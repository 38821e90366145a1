package io.redonce.spring.cache;

import io.redonce.spring.route.Lines;
import io.redonce.spring.route.Outcomes;
import io.redonce.spring.route.Route;
import io.redonce.spring.support.Words;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.Function;
import java.util.function.Supplier;
import java.util.stream.Stream;
import org.apache.commons.logging.Log;
import org.apache.commons.logging.LogFactory;
import org.springframework.dao.DataAccessException;

/** The client of one proxy's lease commands. */
final class Leases {
  private static final Log log = LogFactory.getLog(Leases.class);

  /** The rule of a hand-written cache holds nobody, so there the proxy's own limit starts at 0. */
  private static final Duration LEAST_WAIT_UNDER_PREFIX = Duration.ofSeconds(3);

  private final Lines lines;

  /** For what waits through an outage, which must leave the cache its own lines. */
  private final Lines waitingLines;

  private final Duration maxWait;
  private final List<byte[]> prefixes;
  private final Polls polls = new Polls();
  private final Map<ByteBuffer, byte[]> held = new ConcurrentHashMap<>();
  private final AtomicLong longestLoadNanos = new AtomicLong();
  private final AtomicBoolean hasWarned = new AtomicBoolean();

  Leases(Route route, CacheProperties properties) {
    lines = route.cacheLines();
    waitingLines = route.lines();
    maxWait = properties.maxWait();
    prefixes = properties.prefixes().stream().map(Words::bytes).toList();
  }

  /** Whether a miss has failed since {@code max_loads} left it no place. */
  static boolean isOverCap(Throwable failure) {
    return Outcomes.hasCause(failure, "pool timeout");
  }

  /**
   * Whether a change has met an outage, so that the proxy deletes its key when Redis is back. That
   * debt is lost if this process ends first, so the change must not pass for done.
   */
  static boolean isDeleteOwed(Throwable failure) {
    return Outcomes.hasCause(failure, "delete owed");
  }

  /** The key's value. Of all processes that miss it, one runs {@code loader}. */
  byte[] getOrLoad(Claim claim, Supplier<byte[]> loader, Function<byte[], Duration> ttl) {
    Caller caller = Caller.current();
    try {
      claim.await(caller);
      if (claim.value() != null) {
        return claim.value();
      }
      byte[] value;
      try {
        value = caller.inside(List.of(claim.key())).run(loader);
      } catch (RuntimeException failure) {
        byte[] old = claim.refreshed();
        if (old == null) {
          throw failure;
        }
        logFailedRefresh(failure);
        return old;
      }
      if (!claim.fill(value, ttl.apply(value))) {
        putLoaded(claim.key(), value, ttl.apply(value));
      }
      return value;
    } finally {
      claim.release();
    }
  }

  static void logFailedRefresh(Throwable failure) {
    log.warn("A refresh has failed, so its caller gets the cached value", failure);
  }

  /** The key's value, from a copy if there is one. Null if it has none, or Redis is away. */
  byte[] get(byte[] key) {
    return (byte[]) call("REDONCE.GET", key);
  }

  void put(byte[] key, byte[] value, Duration ttl) {
    call(expiring(ttl, "REDONCE.PUT", key, value));
  }

  /** Stores what a load without a token has found. In an outage its caller goes on without that. */
  void putLoaded(byte[] key, byte[] value, Duration ttl) {
    try {
      put(key, value, ttl);
    } catch (DataAccessException failure) {
      if (!isDeleteOwed(failure)) {
        throw failure;
      }
    }
  }

  /** Says how many keys it has deleted. */
  long evict(byte[] key) {
    return (Long) call("REDONCE.EVICT", key);
  }

  /** The same for a pattern. It {@code mayBlock} the server with {@code KEYS}. */
  long clear(byte[] pattern, boolean mayBlock) {
    return (Long)
        (mayBlock ? call("REDONCE.CLEAR", pattern, "KEYS") : call("REDONCE.CLEAR", pattern));
  }

  /** A plain delete, which sits out a short outage and fails in a long one. */
  void deleteAfterOutage(byte[] key) {
    waitingLines.call("DEL", key);
  }

  Object call(Object... words) {
    return lines.call(words);
  }

  /**
   * For what the caller does not depend on: at worst a lease runs out, and another loads. It gives
   * null for a failure, and runs on an interrupted thread too.
   */
  Object attempt(Object... words) {
    boolean isInterrupted = Thread.interrupted();
    try {
      return call(words);
    } catch (DataAccessException failure) {
      noteFailure(failure);
      return null;
    } finally {
      if (isInterrupted) {
        Thread.currentThread().interrupt();
      }
    }
  }

  /** Logs that a call goes on without the proxy's cache. Only the first time is a warning. */
  void noteFailure(DataAccessException failure) {
    String line = "A call does without the proxy's cache: " + failure.getMessage();
    if (hasWarned.compareAndSet(false, true)) {
      log.warn(line);
    } else {
      log.debug(line);
    }
  }

  Polls polls() {
    return polls;
  }

  /** The tokens of the leases that this process's loads have, by their keys. */
  Map<ByteBuffer, byte[]> held() {
    return held;
  }

  Duration maxWait() {
    return maxWait;
  }

  /** Whether {@code key} is under one of {@code redonce.cache.prefixes}. */
  boolean isHandWritten(byte[] key) {
    return !prefixes.isEmpty() && prefixes.stream().anyMatch(it -> startsWith(key, it));
  }

  static boolean startsWith(byte[] key, byte[] prefix) {
    return Arrays.equals(prefix, 0, prefix.length, key, 0, Math.min(prefix.length, key.length));
  }

  /** How long a caller waits for {@code key} before it has the proxy limit its wait. */
  Duration leastWait(byte[] key) {
    return isHandWritten(key) ? LEAST_WAIT_UNDER_PREFIX : Duration.ZERO;
  }

  void noteLoad(long nanos) {
    longestLoadNanos.accumulateAndGet(nanos, Math::max);
  }

  /** A loader that hangs must not keep its key for ever, and one that is only slow must store. */
  boolean seemsHung(long nanos) {
    return Duration.ofNanos(nanos).compareTo(maxWait) > 0 && nanos > 2 * longestLoadNanos.get();
  }

  static boolean isLimit(Duration ttl) {
    return ttl != null && !ttl.isZero() && !ttl.isNegative();
  }

  static Object[] expiring(Duration ttl, Object... words) {
    if (!isLimit(ttl)) {
      return words;
    }
    return Stream.concat(Stream.of(words), Stream.of("PX", Math.max(1, ttl.toMillis()))).toArray();
  }
}
