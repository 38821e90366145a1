package io.redonce.spring;

import java.time.Duration;
import java.util.Set;
import org.springframework.boot.context.properties.bind.DefaultValue;

/** The starter's own settings. The rest of {@code redonce.*} is the proxy's. */
record RedonceProperties(
    String program, String proxy, @DefaultValue Set<String> exclude, @DefaultValue Cache cache) {

  record Cache(@DefaultValue("true") boolean enabled, @DefaultValue("1m") Duration maxWait) {}
}
