package io.redonce.spring.cache;

import io.redonce.spring.NotExecutedException;
import io.redonce.spring.route.Outcomes;
import java.lang.reflect.InvocationHandler;
import java.lang.reflect.Method;
import java.lang.reflect.Proxy;
import java.time.Duration;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.locks.LockSupport;
import java.util.function.LongSupplier;
import java.util.function.Supplier;
import org.springframework.beans.DirectFieldAccessor;
import org.springframework.dao.DataAccessException;
import org.springframework.data.redis.cache.BatchStrategies;
import org.springframework.data.redis.cache.CacheStatisticsCollector;
import org.springframework.data.redis.cache.RedisCacheWriter;
import org.springframework.util.ReflectionUtils;

/**
 * Stands around Spring's cache writer, and makes its calls with the lease commands. It goes by
 * their names, which differ between the versions of Spring Data Redis. Where a lease command fails,
 * Spring's writer makes the call, and so succeeds or fails as it would without us.
 */
final class LeasingWriter implements InvocationHandler {
  private static final int MOST_STORES = 20;
  private static final long STORE_PAUSE_NANOS = TimeUnit.MILLISECONDS.toNanos(25);

  private final RedisCacheWriter writer;
  private final Leases leases;
  private final Ttls ttls;
  private final CacheStatisticsCollector statistics;
  private final boolean clearsWithKeys;

  private LeasingWriter(RedisCacheWriter writer, Leases leases, Ttls ttls) {
    this.writer = writer;
    this.leases = leases;
    this.ttls = ttls;
    var fields = new DirectFieldAccessor(writer);
    statistics = (CacheStatisticsCollector) fields.getPropertyValue("statistics");
    clearsWithKeys = fields.getPropertyValue("batchStrategy") == BatchStrategies.keys();
  }

  static RedisCacheWriter around(RedisCacheWriter writer, Leases leases, Ttls ttls) {
    return (RedisCacheWriter)
        Proxy.newProxyInstance(
            RedisCacheWriter.class.getClassLoader(),
            new Class<?>[] {RedisCacheWriter.class},
            new LeasingWriter(writer, leases, ttls));
  }

  static boolean standsAround(Object writer) {
    return writer instanceof Proxy && Proxy.getInvocationHandler(writer) instanceof LeasingWriter;
  }

  @Override
  public Object invoke(Object proxy, Method method, Object[] words) {
    Supplier<Object> springs = () -> ReflectionUtils.invokeMethod(method, writer, words);
    if (words == null
        || words.length < 2
        || !(words[0] instanceof String cache && words[1] instanceof byte[] key)) {
      return method.getName().equals("equals") ? proxy == words[0] : springs.get();
    }
    Duration ttl = applyTtl(key, words);
    return switch (method.getName()) {
      case "get" ->
          words.length == 5
              ? getOrLoad(cache, key, (Supplier<?>) words[2], ttl, (Boolean) words[4], springs)
              : get(cache, key, ttl, springs);
      case "retrieve" -> retrieve(cache, key, ttl, springs);
      case "put" -> put(cache, key, (byte[]) words[2], ttl, springs);
      case "remove", "evict", "evictIfPresent" ->
          delete(cache, key, () -> leases.evict(key), springs);
      case "clean", "clear", "invalidate" ->
          delete(cache, key, () -> leases.clear(key, clearsWithKeys), springs);
      default -> springs.get();
    };
  }

  /** Gives the TTL among {@code words}, after it has put the cache's own setting in its place. */
  private Duration applyTtl(byte[] key, Object[] words) {
    for (int at = 2; at < words.length; at++) {
      if (words[at] instanceof Duration managers) {
        words[at] = ttls.of(key, managers);
        return (Duration) words[at];
      }
    }
    return null;
  }

  private Object orElse(Supplier<Object> ours, Supplier<Object> springs) {
    try {
      return ours.get();
    } catch (DataAccessException failure) {
      noteOrThrow(failure);
      return springs.get();
    }
  }

  private void noteOrThrow(DataAccessException failure) {
    if (Leases.isOverCap(failure)) {
      throw failure;
    }
    leases.noteFailure(failure);
  }

  private Object get(String cache, byte[] key, Duration idle, Supplier<Object> springs) {
    StringEntry entry = StringEntry.takeReader(cache);
    if (entry == null) {
      // Nobody is known to load after this miss, so an outage must not be taken for one.
      byte[] copy = Leases.isLimit(idle) ? null : (byte[]) leases.attempt("REDONCE.GET", key);
      return copy == null ? springs.get() : counted(cache, copy);
    } else if (entry.replay() != null) {
      return entry.replay();
    }
    entry.locate(leases, key);
    return orElse(() -> lookUp(cache, entry, key, idle), springs);
  }

  private Object retrieve(String cache, byte[] key, Duration idle, Supplier<Object> springs) {
    StringEntry entry = StringEntry.takeReader(cache);
    if (entry == null) {
      return springs.get();
    }
    entry.locate(leases, key);
    Supplier<Object> ours =
        () -> CompletableFuture.completedFuture(lookUp(cache, entry, key, idle));
    return entry
        .wanted()
        .thenComposeAsync(
            wanted -> (CompletableFuture<?>) orElse(ours, springs), Background.WORKERS);
  }

  private byte[] lookUp(String cache, StringEntry entry, byte[] key, Duration idle) {
    byte[] touched = touch(key, idle);
    return counted(cache, touched == null ? entry.lookUp() : touched);
  }

  /** The key's value, whose time to idle starts again. Null if it has none, or Redis is away. */
  private byte[] touch(byte[] key, Duration idle) {
    return Leases.isLimit(idle)
        ? (byte[]) leases.attempt(Leases.expiring(idle, "GETEX", key))
        : null;
  }

  private Object getOrLoad(
      String cache,
      byte[] key,
      Supplier<?> loader,
      Duration ttl,
      boolean idles,
      Supplier<Object> springs) {
    AtomicBoolean hasLoaded = new AtomicBoolean();
    Supplier<byte[]> noted =
        () -> {
          hasLoaded.set(true);
          counted(cache, null);
          return (byte[]) loader.get();
        };
    byte[] value = touch(key, idles ? ttl : null);
    try {
      if (value == null) {
        value = leases.getOrLoad(new Claim(leases, key, Claim.Kind.SYNCHRONIZED), noted, it -> ttl);
      }
    } catch (DataAccessException failure) {
      if (hasLoaded.get()) {
        throw failure;
      }
      noteOrThrow(failure);
      return springs.get();
    }
    if (!hasLoaded.get()) {
      return counted(cache, value);
    }
    statistics.incPuts(cache);
    return value;
  }

  private Object put(
      String cache, byte[] key, byte[] value, Duration ttl, Supplier<Object> springs) {
    try {
      if (!StringEntry.isWriting()) {
        leases.put(key, value, ttl);
      } else if (!StringEntry.fills(key, value, ttl)) {
        leases.putLoaded(key, value, ttl);
      }
      statistics.incPuts(cache);
    } catch (DataAccessException failure) {
      noteOrThrow(failure);
      if (!Leases.isDeleteOwed(failure)) {
        springs.get();
      } else {
        changeAfterOutage(key, springs);
        outlastOwedDelete(key, value, ttl);
      }
    }
    return null;
  }

  /** That delete may come after Spring's put, and until it has, the proxy shows no value. */
  private void outlastOwedDelete(byte[] key, byte[] value, Duration ttl) {
    try {
      for (int stores = 0; stores < MOST_STORES && leases.get(key) == null; stores++) {
        LockSupport.parkNanos(STORE_PAUSE_NANOS);
        leases.put(key, value, ttl);
      }
    } catch (DataAccessException outage) {
      // Spring's put has succeeded, so at worst the key is loaded again.
      leases.noteFailure(outage);
    }
  }

  private Object delete(String cache, byte[] key, LongSupplier ours, Supplier<Object> springs) {
    try {
      long count = ours.getAsLong();
      statistics.incDeletesBy(cache, (int) Math.min(count, Integer.MAX_VALUE));
      return count > 0;
    } catch (DataAccessException failure) {
      if (Leases.isDeleteOwed(failure) && SecondEvictions.areRunning()) {
        // The application has not asked for this one, so it must not wait for it.
        return false;
      }
      noteOrThrow(failure);
      return Leases.isDeleteOwed(failure) ? changeAfterOutage(key, springs) : springs.get();
    }
  }

  /** Spring's writer sits out a short outage, and fails in a long one. A pattern is a key here. */
  private Object changeAfterOutage(byte[] key, Supplier<Object> springs) {
    try {
      return springs.get();
    } catch (NotExecutedException failure) {
      if (!Outcomes.isLettucesFailureToConnect(failure)) {
        throw failure;
      }
      // Directly, the cache's reads would have opened the connection, and it would wait now.
      leases.deleteAfterOutage(key);
      return springs.get();
    }
  }

  private byte[] counted(String cache, byte[] value) {
    statistics.incGets(cache);
    if (value == null) {
      statistics.incMisses(cache);
    } else {
      statistics.incHits(cache);
    }
    return value;
  }
}
