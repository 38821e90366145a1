package io.redonce.spring;

/** A connection to the proxy for one caller at a time, on the application's own driver. */
interface Line {
  /** The reply: null, a {@code Long}, a {@code byte[]}, or a list of these. */
  Object call(String command, byte[]... arguments);

  boolean isUsable();

  void close();
}
