package io.redonce.tests;

import static org.assertj.core.api.Assertions.assertThat;

import io.micrometer.core.instrument.MeterRegistry;
import java.lang.reflect.Method;

/** Health and metrics. */
class ActuatorTest extends WithRedis {
  /** By reflection, since Boot 4 has moved the type. */
  private static String health(App app) throws Exception {
    Object indicator = app.context.getBean("redonceHealthIndicator");
    Method health = indicator.getClass().getInterfaces()[0].getMethod("health");
    return health.invoke(indicator).toString();
  }

  private static double count(App app, String name) {
    return app.bean(MeterRegistry.class).get(name).functionCounter().count();
  }

  @Drivers
  void healthFollowsRedisAndCountersOutliveRestart(String driver) throws Exception {
    try (App app = App.on(relay.port(), driver, "~.timeout=60s " + App.HASTY)) {
      for (int round = 1; round <= 2; round++) {
        App.eventually(() -> health(app).startsWith("UP"));
        relay.cutNextReply("tally");
        assertThat(app.increment("tally")).isEqualTo(round);
        double recovered = round;
        App.eventually(() -> count(app, "redonce.replies.recovered") == recovered);
        App.killProxy();
        App.eventually(() -> count(app, "redonce.proxy.restarts") == recovered);
      }
      var timer = app.bean(MeterRegistry.class).get("redonce.db.client.operation.duration");
      timer = timer.tags("factory", "redisConnectionFactory", "error.type", "none");
      assertThat(timer.tag("db.operation.name", "incr").functionTimer().count()).isPositive();

      server.kill();
      assertThat(health(app)).startsWith("DOWN").contains("restarts=2", "error=");
    }
  }
}
