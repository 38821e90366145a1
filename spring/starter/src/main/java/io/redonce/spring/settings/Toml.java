package io.redonce.spring.settings;

import java.time.Duration;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;

/** The proxy's settings, which are put together key by key. Its text holds passwords. */
public final class Toml {
  private final Map<Object, Object> root = new LinkedHashMap<>();

  /** Sets a key whose parts are separated by dots, unless it is set or the value is null. */
  public void offer(String key, Object value) {
    offer(List.of(key.split("\\.")), value);
  }

  /** The same for a path, in which an {@code Integer} is a place in a list. */
  @SuppressWarnings("unchecked")
  public void offer(List<?> path, Object value) {
    if (value == null) {
      return;
    }
    Map<Object, Object> table = root;
    for (Object part : path.subList(0, path.size() - 1)) {
      if (!(table.computeIfAbsent(part, it -> new LinkedHashMap<>()) instanceof Map<?, ?> inner)) {
        throw new IllegalArgumentException("redonce: `" + part + "` has a value and keys below it");
      }
      table = (Map<Object, Object>) inner;
    }
    table.putIfAbsent(path.get(path.size() - 1), value);
  }

  /** Takes the item at {@code place} out of the list at {@code key}. */
  public void remove(String key, int place) {
    if (get(key) instanceof Map<?, ?> list) {
      list.remove(place);
    }
  }

  /** The value of a key whose parts are separated by dots, or null. */
  public Object get(String key) {
    Object value = root;
    for (String part : key.split("\\.")) {
      value = value instanceof Map<?, ?> table ? table.get(part) : null;
    }
    return value;
  }

  /** The values of a table, or the items of a list. */
  public List<Object> items(String key) {
    return get(key) instanceof Map<?, ?> table ? new ArrayList<>(table.values()) : List.of();
  }

  /** The settings as a TOML file. */
  public String text() {
    return entries(root, "\n");
  }

  private static String entries(Map<?, ?> table, String separator) {
    return table.entrySet().stream()
        .map(entry -> render(entry.getKey().toString()) + " = " + render(entry.getValue()))
        .collect(Collectors.joining(separator));
  }

  private static String render(Object value) {
    if (value instanceof Map<?, ?> table) {
      boolean isList = table.keySet().stream().allMatch(Integer.class::isInstance);
      return isList ? render(List.copyOf(table.values())) : "{" + entries(table, ", ") + "}";
    } else if (value instanceof List<?> list) {
      return list.stream().map(Toml::render).collect(Collectors.joining(", ", "[", "]"));
    } else if (value instanceof Duration duration) {
      return render(duration.toNanos() / 1000 + "us");
    } else if (value instanceof String text) {
      return text.codePoints().mapToObj(Toml::escape).collect(Collectors.joining("", "\"", "\""));
    }
    return value.equals(Double.POSITIVE_INFINITY) ? "inf" : value.toString();
  }

  private static String escape(int point) {
    boolean isPlain = point >= ' ' && point <= '~' && point != '"' && point != '\\';
    return isPlain ? Character.toString(point) : "\\U%08X".formatted(point);
  }
}
