package clients;

import io.lettuce.core.ClientOptions;
import io.lettuce.core.ClientOptions.DisconnectedBehavior;
import java.time.Duration;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.data.redis.connection.RedisStandaloneConfiguration;
import org.springframework.data.redis.connection.lettuce.LettuceClientConfiguration;
import org.springframework.data.redis.connection.lettuce.LettuceConnectionFactory;

/** A Spring application that reaches Redis through Lettuce. */
final class SessionContext {
  /** The property {@code namespace} replaces Spring Session's own. */
  static final String NAMESPACE = "${namespace:spring:session}";

  private SessionContext() {}

  static AnnotationConfigApplicationContext start(Class<?> configuration, int port) {
    var server = new RedisStandaloneConfiguration("127.0.0.1", port);
    var options =
        ClientOptions.builder().disconnectedBehavior(DisconnectedBehavior.REJECT_COMMANDS).build();
    var client =
        LettuceClientConfiguration.builder()
            .clientOptions(options)
            .commandTimeout(Duration.ofSeconds(5))
            .build();
    var context = new AnnotationConfigApplicationContext();
    context.registerBean(
        LettuceConnectionFactory.class, () -> new LettuceConnectionFactory(server, client));
    context.register(configuration);
    context.refresh();
    return context;
  }
}
