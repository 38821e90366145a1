package io.redonce.spring.cache;

import java.time.Duration;
import java.util.Arrays;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.function.Supplier;
import org.springframework.cache.Cache;

/**
 * An entry of Spring's Redis cache. The application's cache still makes the key, the bytes and the
 * TTL, and its {@link LeasingWriter} finds here which entry they are for.
 */
final class StringEntry extends Entry {
  private static final ThreadLocal<StringEntry> READER = new ThreadLocal<>();
  private static final ThreadLocal<StringEntry> WRITER = new ThreadLocal<>();

  private Claim.Kind kind = Claim.Kind.PLAIN;

  /** Whether the lookup gave bytes. If the method runs all the same, they were of no use. */
  private boolean hadBytes;

  private byte[] replay;

  StringEntry(Cache cache, CachedCall call) {
    super(cache, call);
  }

  /** The entry that this thread is reading from {@code cache}, for the first who asks. */
  static StringEntry takeReader(String cache) {
    StringEntry entry = READER.get();
    if (entry == null || !entry.getName().equals(cache)) {
      return null;
    }
    READER.set(null);
    return entry;
  }

  /** Whether this thread is storing what a {@code @Cacheable} method has returned. */
  static boolean isWriting() {
    return WRITER.get() != null;
  }

  /** Takes in the put of a thread that is writing, and says whether it needs nothing more. */
  static boolean fills(byte[] key, byte[] value, Duration ttl) {
    StringEntry entry = WRITER.get();
    if (entry.claim == null || !Arrays.equals(entry.claim.key(), key)) {
      return false;
    }
    boolean isNeedless = !entry.hadBytes && entry.claim.value() != null;
    return entry.claim.fill(value, ttl) || isNeedless;
  }

  /** The bytes that the cache is to deserialize in place of a read, or null. */
  byte[] replay() {
    return replay;
  }

  void locate(Leases leases, byte[] key) {
    this.leases = leases;
    claim = new Claim(leases, key, kind);
  }

  /** Completes once someone wants the result. Until then, a lease would only hold others up. */
  CompletableFuture<Void> wanted() {
    return call.wanted();
  }

  /** Only the first cache of a call takes a lease at once, so that no two callers cross. */
  byte[] lookUp() {
    byte[] value;
    if (call.isFirst(this)) {
      claim.ask(call.caller());
      value = claim.value();
    } else {
      value = leases.get(claim.key());
    }
    hadBytes = value != null;
    return value;
  }

  @Override
  ValueWrapper read() {
    return Scopes.with(READER, this, () -> target().get(key));
  }

  @Override
  CompletableFuture<?> readAsync() {
    return Scopes.with(READER, this, () -> target().retrieve(key));
  }

  @Override
  ValueWrapper loadedByAnother() {
    return hadBytes ? null : deserialize(claim.value());
  }

  @Override
  ValueWrapper refreshed() {
    return deserialize(claim.refreshed());
  }

  private ValueWrapper deserialize(byte[] bytes) {
    replay = bytes;
    return bytes == null ? null : read();
  }

  @Override
  void write(Object key, Object value) {
    Scopes.with(
        WRITER,
        this,
        () -> {
          target().put(key, value);
          return null;
        });
  }

  /** For {@code sync = true}. It is the loader that waits, as for any other annotation. */
  @Override
  @SuppressWarnings("unchecked")
  public <T> T get(Object key, Callable<T> loader) {
    kind = Claim.Kind.SYNCHRONIZED;
    ValueWrapper found = get(key);
    if (found != null) {
      return (T) found.get();
    }
    T value;
    try {
      value = loader.call();
    } catch (Exception failure) {
      throw new ValueRetrievalException(key, loader, failure);
    }
    return keep(value);
  }

  @Override
  @SuppressWarnings("unchecked")
  public <T> CompletableFuture<T> retrieve(Object key, Supplier<CompletableFuture<T>> loader) {
    if (!call.canGoAsync()) {
      return super.retrieve(key, loader);
    }
    kind = Claim.Kind.SYNCHRONIZED;
    return retrieve(key)
        .thenCompose(
            found ->
                found == null
                    ? loader.get().thenApply(this::keep)
                    : CompletableFuture.completedFuture(
                        (T) (found instanceof ValueWrapper it ? it.get() : found)));
  }

  private <T> T keep(T value) {
    if (!call.isServed()) {
      write(key, value);
    }
    return value;
  }
}
