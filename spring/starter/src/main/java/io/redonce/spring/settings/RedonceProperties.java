package io.redonce.spring.settings;

import java.nio.file.Path;
import java.util.Set;
import org.springframework.boot.context.properties.bind.DefaultValue;
import org.springframework.util.StringUtils;

/**
 * The starter's own settings, but for the cache's. The rest of {@code redonce.*} is the proxy's.
 */
public record RedonceProperties(
    String program, String unpackFolder, String proxy, @DefaultValue Set<String> exclude) {
  /** Where the folder for the program and its sockets is made. */
  public Path parentFolder() {
    boolean isSet = StringUtils.hasText(unpackFolder);
    return Path.of(isSet ? unpackFolder : System.getProperty("java.io.tmpdir")).toAbsolutePath();
  }
}
