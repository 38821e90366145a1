package io.redonce.spring.cache;

import io.redonce.spring.route.Route;
import io.redonce.spring.support.Words;
import java.time.Duration;
import java.util.Arrays;
import java.util.function.Supplier;
import org.springframework.dao.DataAccessException;
import org.springframework.data.redis.serializer.RedisSerializer;
import org.springframework.util.Assert;

/** What stands behind {@code Redonce.getOrLoad}. It is public only for that class. */
public final class Rows {
  private static final Duration NEGATIVE_TTL = Duration.ofSeconds(30);

  /** Most serializers read this as null, and so the application's own reads take it for a miss. */
  private static final byte[] EMPTY = {};

  /** For those to which nothing is a value, as for strings. */
  private static final byte[] ABSENT = Words.bytes("\0redonce:absent");

  private final Leases leases;

  /** For the keys behind {@code route}. */
  public Rows(Route route) {
    leases = new Leases(route, CacheProperties.DEFAULTS);
  }

  /** What a template sends for {@code value}. One with no serializer takes bytes as they are. */
  @SuppressWarnings("unchecked")
  public static byte[] bytes(RedisSerializer<?> serializer, Object value) {
    Assert.notNull(value, "a key can't be null");
    return serializer == null
        ? (byte[]) value
        : ((RedisSerializer<Object>) serializer).serialize(value);
  }

  /** The key's value, or null for a row that does not exist. */
  public Object getOrLoad(byte[] key, Duration ttl, RedisSerializer<?> values, Supplier<?> loader) {
    Assert.isTrue(Leases.isLimit(ttl), "the TTL must be more than zero");
    Assert.notNull(loader, "the loader can't be null");
    Duration negativeTtl = ttl.compareTo(NEGATIVE_TTL) < 0 ? ttl : NEGATIVE_TTL;
    Supplier<byte[]> serialized =
        () -> {
          Object row = loader.get();
          return row == null ? absence(values) : bytes(values, row);
        };
    byte[] value =
        leases.getOrLoad(
            new Claim(leases, key, Claim.Kind.PLAIN),
            serialized,
            it -> isAbsence(it, values) ? negativeTtl : ttl);
    if (isAbsence(value, values)) {
      return null;
    }
    return values == null ? value : values.deserialize(value);
  }

  /** Deletes the key, and keeps a load that has begun from storing. */
  public void evict(byte[] key) {
    try {
      leases.evict(key);
    } catch (DataAccessException failure) {
      if (!Leases.isDeleteOwed(failure)) {
        throw failure;
      }
      leases.deleteAfterOutage(key);
    }
  }

  private static boolean isAbsence(byte[] value, RedisSerializer<?> values) {
    return Arrays.equals(value, value.length == 0 ? absence(values) : ABSENT);
  }

  private static byte[] absence(RedisSerializer<?> values) {
    try {
      return values != null && values.deserialize(EMPTY) == null ? EMPTY : ABSENT;
    } catch (RuntimeException unreadable) {
      return ABSENT;
    }
  }
}
