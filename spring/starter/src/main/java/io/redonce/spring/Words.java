package io.redonce.spring;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.List;
import java.util.Objects;

/** Converts between text and the bytes of commands and replies. */
final class Words {
  private Words() {}

  static byte[] bytes(Object word) {
    Objects.requireNonNull(word, "an argument of a Redis command can't be null");
    return word instanceof byte[] bytes ? bytes : word.toString().getBytes(UTF_8);
  }

  /** The reply with a string in place of each {@code byte[]}. */
  static Object asText(Object reply) {
    if (reply instanceof List<?> list) {
      return list.stream().map(Words::asText).toList();
    }
    return reply instanceof byte[] bytes ? new String(bytes, UTF_8) : reply;
  }
}
