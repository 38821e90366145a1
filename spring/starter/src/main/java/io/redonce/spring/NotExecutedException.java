package io.redonce.spring;

import org.springframework.dao.TransientDataAccessException;

/** The command changed nothing and never will, so it is safe to send again. */
public class NotExecutedException extends TransientDataAccessException {
  private static final long serialVersionUID = 1;

  /** Makes one, as for a test of your own error handling. The cause may be null. */
  public NotExecutedException(String message, Throwable cause) {
    super(message, cause);
  }
}
