package io.redonce.spring;

import org.springframework.dao.NonTransientDataAccessException;

/**
 * The command may have run. Send it again only if running twice does no harm, or if it has a {@link
 * Redonce request id}.
 */
public class UnknownOutcomeException extends NonTransientDataAccessException {
  private static final long serialVersionUID = 1;

  /** Makes one, as for a test of your own error handling. The cause may be null. */
  public UnknownOutcomeException(String message, Throwable cause) {
    super(message, cause);
  }
}
