package io.redonce.judge;

import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import io.lettuce.core.resource.ClientResources;
import java.io.IOException;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import org.springframework.boot.context.config.ConfigDataEnvironmentPostProcessor;
import org.springframework.boot.context.properties.source.ConfigurationPropertySources;
import org.springframework.core.NestedExceptionUtils;
import org.springframework.core.env.MapPropertySource;
import org.springframework.core.env.StandardEnvironment;

/** Prints what Spring Boot makes of each folder of settings files, as one line of JSON. */
public final class Judge {
  private Judge() {}

  /** Takes a file whose lines have a folder, a tab, and the profiles to activate, if any. */
  public static void main(String[] args) throws IOException, ReflectiveOperationException {
    Gson gson = new GsonBuilder().serializeNulls().create();
    PrintStream out = new PrintStream(System.out, true, StandardCharsets.UTF_8);
    ClientResources resources = ClientResources.create();
    Boot boot = new Boot(resources);
    try {
      for (String line : Files.readAllLines(Path.of(args[0]))) {
        String[] fields = line.split("\t", -1);
        out.println(gson.toJson(verdict(boot, fields[0], fields[1])));
      }
    } finally {
      resources.shutdown();
    }
  }

  private static Map<String, Object> verdict(Boot boot, String folder, String profiles) {
    Map<String, Object> arguments = new HashMap<>();
    arguments.put("spring.config.location", "file:" + folder + "/");
    if (!profiles.isEmpty()) {
      arguments.put("spring.profiles.active", profiles);
    }
    StandardEnvironment environment = new StandardEnvironment();
    environment.getPropertySources().addFirst(new MapPropertySource("arguments", arguments));
    ConfigurationPropertySources.attach(environment);
    try {
      ConfigDataEnvironmentPostProcessor.applyTo(environment);
      return boot.settings(environment);
    } catch (RuntimeException refusal) {
      return Map.of("refused", NestedExceptionUtils.getMostSpecificCause(refusal).toString());
    }
  }
}
