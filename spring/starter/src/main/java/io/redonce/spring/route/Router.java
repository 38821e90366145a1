package io.redonce.spring.route;

import io.redonce.spring.child.ChildProxy;
import io.redonce.spring.child.Program;
import io.redonce.spring.settings.PassedSettings;
import io.redonce.spring.settings.RedonceProperties;
import io.redonce.spring.settings.SettingsCustomizer;
import io.redonce.spring.settings.TlsSettings;
import io.redonce.spring.settings.Toml;
import io.redonce.spring.start.BootVersion;
import io.redonce.spring.start.StartFailure;
import java.math.BigDecimal;
import java.nio.file.Path;
import java.security.GeneralSecurityException;
import java.time.Duration;
import java.util.List;
import java.util.Optional;
import java.util.regex.Pattern;
import java.util.stream.Stream;
import javax.net.ssl.KeyManager;
import javax.net.ssl.TrustManager;
import org.springframework.beans.factory.BeanFactory;
import org.springframework.boot.context.properties.bind.Binder;
import org.springframework.boot.ssl.SslBundles;
import org.springframework.core.env.Environment;
import org.springframework.data.redis.connection.RedisClusterConfiguration;
import org.springframework.data.redis.connection.RedisConfiguration;
import org.springframework.data.redis.connection.RedisStandaloneConfiguration;
import org.springframework.util.StringUtils;

/** Finds or starts the proxy for a connection factory, and fits their timeouts to each other. */
final class Router {
  /** How much longer than the proxy's deadline the client waits, so that the proxy speaks first. */
  private static final Duration MARGIN = Duration.ofSeconds(1);

  private static final Duration PROXYS_DEFAULT = Duration.ofSeconds(3);
  private static final Duration NO_LIMIT = Duration.ofHours(1);

  private final Environment environment;
  private final RedonceProperties properties;
  private final BeanFactory beans;

  /** The server that {@code redonce.proxy} is taken to lead to. */
  private List<Object> behindProxy;

  Router(Environment environment, RedonceProperties properties, BeanFactory beans) {
    this.environment = environment;
    this.properties = properties;
    this.beans = beans;
  }

  /** An {@link IllegalArgumentException} says what keeps this factory from having a route. */
  Route route(String name, Origin origin) throws GeneralSecurityException {
    Toml settings = new PassedSettings(environment).read();
    boolean isCluster = origin.server() instanceof RedisClusterConfiguration;
    if (StringUtils.hasText(properties.proxy())) {
      settings.offer("timeouts.deadline", PROXYS_DEFAULT);
      Hop hop = hop(runningProxy(origin), origin, settings);
      String promise =
          "they go through the proxy at " + hop.proxy().getHostName() + ":" + hop.proxy().getPort();
      return new Route(name, isCluster, promise, hop, origin::login, Optional.empty());
    }
    ChildProxy child = startChild(origin, settings);
    Hop hop = hop(child.address(), origin, settings);
    return new Route(name, isCluster, promise(settings), hop, hop::proxy, Optional.of(child));
  }

  private static String promise(Toml settings) {
    Duration wait = (Duration) settings.get("timeouts.deadline");
    if (settings.get("breaker.patience") instanceof Duration patience
        && patience.compareTo(wait) < 0) {
      wait = patience;
    }
    return "writes run %s, and calls wait up to %s s through an outage"
        .formatted(
            "at-most-once".equals(settings.get("writes")) ? "at most once" : "once",
            BigDecimal.valueOf(wait.toMillis(), 3).stripTrailingZeros().toPlainString());
  }

  private static Hop hop(RedisStandaloneConfiguration proxy, Origin origin, Toml settings) {
    proxy.setDatabase(origin.server().getDatabaseOrElse(() -> 0));
    Duration deadline = (Duration) settings.get("timeouts.deadline");
    Duration own = origin.timeout().isZero() ? NO_LIMIT : origin.timeout();
    return new Hop(proxy, Stream.of(own, deadline.plus(MARGIN)).max(Duration::compareTo).get());
  }

  private ChildProxy startChild(Origin origin, Toml settings) throws GeneralSecurityException {
    if (origin.obstacle() != null) {
      throw new IllegalArgumentException(origin.obstacle());
    }
    ServerSettings.describe(origin, settings);
    if (origin.usesTls()) {
      describeTls(origin, settings);
    }
    // A command that had time enough on a direct connection still has.
    settings.offer("timeouts.deadline", origin.timeout().isZero() ? NO_LIMIT : origin.timeout());
    Binder.get(environment)
        .bind(BootVersion.redisPrefix() + ".connect-timeout", Duration.class)
        .ifBound(time -> settings.offer("timeouts.connect", time.isZero() ? null : time));
    beans
        .getBeanProvider(SettingsCustomizer.class)
        .orderedStream()
        .forEach(it -> it.customize(settings));
    origin
        .listener()
        .forEach((key, value) -> settings.offer(List.of("proxy", "listeners", -1, key), value));
    Program program = Program.find(properties, getClass().getClassLoader());
    Optional<Path> socketParent =
        origin.prefersUnixSocket() ? Optional.of(properties.parentFolder()) : Optional.empty();
    return ChildProxy.start(program, settings, socketParent);
  }

  private void describeTls(Origin origin, Toml settings) throws GeneralSecurityException {
    TrustManager[] trusted = origin.trustManagers();
    KeyManager[] identities = origin.keyManagers();
    String bundle = environment.getProperty("spring.data.redis.ssl.bundle");
    if (StringUtils.hasText(bundle) && BootVersion.isAtLeast(3, 1)) {
      var managers = beans.getBean(SslBundles.class).getBundle(bundle).getManagers();
      trusted = trusted == null ? managers.getTrustManagers() : trusted;
      identities = identities == null ? managers.getKeyManagers() : identities;
    }
    TlsSettings.describe(
        trusted == null ? TlsSettings.jvmTrust() : trusted,
        identities == null ? new KeyManager[0] : identities,
        settings);
  }

  /** The application logs in there as it would at the server. */
  private RedisStandaloneConfiguration runningProxy(Origin origin) {
    Toml server = new Toml();
    ServerSettings.describe(origin, server);
    List<Object> place =
        List.of(
            ((String) server.get("url")).replaceFirst("/\\d+$", ""),
            server.items("sentinel"),
            server.items("cluster"));
    if (behindProxy != null && !behindProxy.equals(place)) {
      throw new IllegalArgumentException("redonce.proxy stands for another factory's server");
    }
    behindProxy = place;
    RedisStandaloneConfiguration proxy = parse(properties.proxy().strip());
    var login = (RedisConfiguration.WithPassword) origin.server();
    proxy.setUsername(login.getUsername());
    proxy.setPassword(login.getPassword());
    return proxy;
  }

  private static RedisStandaloneConfiguration parse(String address) {
    var parts = Pattern.compile("(?:redis://)?(?:([^@/]+):)?(\\d{1,5})/?").matcher(address);
    if (!parts.matches()) {
      // Not quoted, since it may be a URL with a password.
      throw new StartFailure(
          "redonce.proxy is not an address.",
          "Write PORT or HOST:PORT. The login stays under spring.data.redis.",
          null);
    }
    String host = parts.group(1) == null ? "127.0.0.1" : parts.group(1).replaceAll("[\\[\\]]", "");
    return new RedisStandaloneConfiguration(host, Integer.parseInt(parts.group(2)));
  }
}
