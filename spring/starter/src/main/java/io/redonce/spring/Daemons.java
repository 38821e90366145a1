package io.redonce.spring;

import java.util.concurrent.ScheduledThreadPoolExecutor;
import org.springframework.scheduling.concurrent.CustomizableThreadFactory;

/** Threads for the starter's background work, which don't keep the application alive. */
final class Daemons {
  private Daemons() {}

  static ScheduledThreadPoolExecutor scheduler(String name, int threads) {
    var factory = new CustomizableThreadFactory(name);
    factory.setDaemon(true);
    var scheduler = new ScheduledThreadPoolExecutor(threads, factory);
    scheduler.setRemoveOnCancelPolicy(true);
    return scheduler;
  }
}
