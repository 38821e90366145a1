package io.redonce.spring.child;

import io.redonce.spring.settings.RedonceProperties;
import io.redonce.spring.start.StartFailure;
import java.io.File;
import java.io.IOException;
import java.net.URL;
import java.util.Arrays;
import java.util.Optional;
import org.springframework.util.StringUtils;

/** The {@code redonce} program: from {@code redonce.program}, a jar or {@code PATH}. */
public interface Program {
  /** Runs it with {@code command}'s arguments. The first word of those is set here. */
  Process start(ProcessBuilder command) throws IOException;

  /** Fails with a message on how to get one if there is none. */
  static Program find(RedonceProperties properties, ClassLoader classes) {
    if (StringUtils.hasText(properties.program())) {
      return at(properties.program());
    }
    Platform platform = Platform.current();
    String name = platform.programName();
    URL packed = classes.getResource("io/redonce/program/" + platform.classifier() + "/" + name);
    if (packed != null) {
      return new PackedProgram(packed, name, properties.parentFolder());
    }
    String folders = Optional.ofNullable(System.getenv("PATH")).orElse("");
    return Arrays.stream(folders.split(File.pathSeparator))
        .filter(StringUtils::hasText)
        .map(folder -> new File(folder, name))
        .filter(file -> file.isFile() && file.canExecute())
        .findFirst()
        .map(file -> at(file.getPath()))
        .orElseThrow(() -> missing(platform));
  }

  /** The one in this file. */
  static Program at(String path) {
    return command -> {
      command.command().set(0, path);
      return command.start();
    };
  }

  private static StartFailure missing(Platform platform) {
    return new StartFailure(
        "No jar on the class path has the redonce program for %s, and it is not on PATH."
            .formatted(platform.classifier()),
        """
        Do one of these:
          - use an io.redonce:redonce-program that was built for this platform, and don't exclude it
          - put it on PATH: in redonce's checkout, cargo install --locked --path crates/redonce-cli
          - set redonce.program to its path
          - set redonce.proxy to the address of a proxy that runs already
        Or set redonce.enabled=false to connect directly.\
        """,
        null);
  }
}
