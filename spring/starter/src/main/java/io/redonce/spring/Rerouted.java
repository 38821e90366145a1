package io.redonce.spring;

/** A connection factory that leads to a proxy, in place of the one that the application made. */
interface Rerouted {
  /** For calls under a request id. */
  Lines lines();

  /** For the cache and the metrics, which must not wait for those. */
  Lines cacheLines();

  /** Closes the connections that are not in use, since the proxy that they led to has ended. */
  void closeIdle();

  void destroy();
}
