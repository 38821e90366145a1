package io.redonce.spring.cache;

import java.util.LinkedHashSet;
import java.util.Set;
import org.apache.commons.logging.Log;
import org.apache.commons.logging.LogFactory;
import org.springframework.cache.Cache;
import org.springframework.transaction.support.TransactionSynchronization;
import org.springframework.transaction.support.TransactionSynchronizationManager;

/**
 * What one transaction has evicted, which is evicted again when it ends. Before a commit, others
 * still read the old row and may cache it. Before a rollback, the transaction may cache the new
 * one.
 */
final class SecondEvictions implements TransactionSynchronization {
  private static final Log log = LogFactory.getLog(SecondEvictions.class);

  /** The name under which a transaction has its own. */
  private static final Object RESOURCE = SecondEvictions.class;

  private static final Object ALL_KEYS = new Object();

  private static final ThreadLocal<Boolean> RUNNING = new ThreadLocal<>();

  private record Eviction(Cache cache, Object key) {}

  private final Set<Eviction> evictions = new LinkedHashSet<>();

  private SecondEvictions() {}

  static void add(Cache cache, Object key) {
    if (!TransactionSynchronizationManager.isSynchronizationActive()
        || !TransactionSynchronizationManager.isActualTransactionActive()) {
      return;
    }
    var own = (SecondEvictions) TransactionSynchronizationManager.getResource(RESOURCE);
    if (own == null) {
      own = new SecondEvictions();
      TransactionSynchronizationManager.registerSynchronization(own);
      own.resume();
    }
    own.evictions.add(new Eviction(cache, key));
  }

  static void addAll(Cache cache) {
    add(cache, ALL_KEYS);
  }

  /** For a key that the transaction has given a new value. */
  static void cancel(Cache cache, Object key) {
    if (TransactionSynchronizationManager.getResource(RESOURCE) instanceof SecondEvictions own) {
      own.evictions.remove(new Eviction(cache, key));
    }
  }

  /** Whether the eviction that this thread is making is a second one. */
  static boolean areRunning() {
    return RUNNING.get() != null;
  }

  @Override
  public void suspend() {
    TransactionSynchronizationManager.unbindResourceIfPossible(RESOURCE);
  }

  @Override
  public void resume() {
    // One that was made after the commit may have the place.
    suspend();
    TransactionSynchronizationManager.bindResource(RESOURCE, this);
  }

  @Override
  public void beforeCompletion() {
    // Under JTA, another thread may tell of the end.
    suspend();
  }

  /** So that it is done before the listeners that may read the new row. */
  @Override
  public int getOrder() {
    return HIGHEST_PRECEDENCE;
  }

  @Override
  public void afterCommit() {
    evict();
  }

  @Override
  public void afterCompletion(int status) {
    suspend();
    evict();
  }

  private void evict() {
    for (Eviction eviction : evictions) {
      RUNNING.set(true);
      try {
        if (eviction.key() == ALL_KEYS) {
          eviction.cache().clear();
        } else {
          eviction.cache().evict(eviction.key());
        }
      } catch (RuntimeException failure) {
        log.warn("The cache '" + eviction.cache().getName() + "' may keep an old row", failure);
      } finally {
        RUNNING.remove();
      }
    }
    evictions.clear();
  }
}
