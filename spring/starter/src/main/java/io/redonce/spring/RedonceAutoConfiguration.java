package io.redonce.spring;

import org.springframework.beans.factory.ObjectProvider;
import org.springframework.boot.autoconfigure.AutoConfiguration;
import org.springframework.boot.autoconfigure.condition.ConditionalOnBooleanProperty;
import org.springframework.boot.autoconfigure.condition.ConditionalOnClass;
import org.springframework.boot.autoconfigure.condition.ConditionalOnMissingBean;
import org.springframework.boot.autoconfigure.condition.ConditionalOnSingleCandidate;
import org.springframework.boot.context.properties.bind.Binder;
import org.springframework.boot.ssl.SslBundles;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;
import org.springframework.context.annotation.Import;
import org.springframework.context.annotation.Lazy;
import org.springframework.core.env.Environment;
import org.springframework.data.redis.connection.RedisConnectionFactory;

/** Sends the application's Redis traffic through a redonce proxy. */
@AutoConfiguration(
    afterName = {
      "org.springframework.boot.autoconfigure.data.redis.RedisAutoConfiguration",
      "org.springframework.boot.data.redis.autoconfigure.DataRedisAutoConfiguration"
    })
@ConditionalOnClass(RedisConnectionFactory.class)
@ConditionalOnBooleanProperty(name = "redonce.enabled", matchIfMissing = true)
@Import({HealthConfiguration.Boot3.class, HealthConfiguration.Boot4.class})
public class RedonceAutoConfiguration {
  RedonceAutoConfiguration() {}

  @Bean
  static Routes redonceRoutes(Environment environment, ObjectProvider<SslBundles> bundles) {
    RedonceProperties properties = bind(environment);
    return new Routes(new Router(environment, properties, bundles), properties.exclude());
  }

  @Bean
  @ConditionalOnBooleanProperty(name = "redonce.cache.enabled", matchIfMissing = true)
  static CacheManagers redonceCacheManagers(Environment environment) {
    return new CacheManagers(bind(environment).cache().maxWait());
  }

  /** Lazy, since the primary factory may be excluded. */
  @Bean
  @Lazy
  @ConditionalOnMissingBean
  @ConditionalOnSingleCandidate(RedisConnectionFactory.class)
  Redonce redonce(RedisConnectionFactory factory) {
    return Redonce.of(factory);
  }

  /** Post-processors are made before Boot binds any bean. */
  private static RedonceProperties bind(Environment environment) {
    return Binder.get(environment).bindOrCreate("redonce", RedonceProperties.class);
  }

  @Configuration(proxyBeanMethods = false)
  @ConditionalOnClass(name = "io.micrometer.core.instrument.MeterRegistry")
  static class MetricsConfiguration {
    @Bean
    ProxyMetrics redonceMetrics(Routes routes) {
      return new ProxyMetrics(routes);
    }
  }
}
