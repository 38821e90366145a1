package io.redonce.spring.route;

import io.redonce.spring.NotExecutedException;
import io.redonce.spring.RefusedException;
import io.redonce.spring.UnknownOutcomeException;
import java.util.Objects;
import java.util.stream.Stream;
import org.springframework.core.NestedExceptionUtils;
import org.springframework.dao.DataAccessException;
import org.springframework.dao.QueryTimeoutException;
import org.springframework.data.redis.RedisConnectionFailureException;
import org.springframework.data.redis.RedisSystemException;
import org.springframework.data.redis.connection.RedisPipelineException;

/**
 * Turns the proxy's errors, and the loss of the hop to it, into our exceptions. Only here are the
 * proxy's codes and causes read.
 */
public final class Outcomes {
  private static final String NOT_EXECUTED = "NOTEXECUTED ";
  private static final String UNKNOWN = "UNKNOWN ";

  private Outcomes() {}

  /** The exception for an error reply, or null if the error is the server's own. */
  public static DataAccessException ofReply(String error, Throwable cause) {
    if (error != null && error.startsWith(UNKNOWN)) {
      return unknown(error.substring(UNKNOWN.length()), cause);
    } else if (error == null || !error.startsWith(NOT_EXECUTED)) {
      return null;
    }
    String text = error.substring(NOT_EXECUTED.length());
    if (text.startsWith("refused") || text.startsWith("idempotency key reused")) {
      return new RefusedException(text, cause);
    } else if (text.startsWith("authentication failed")) {
      // As on a direct connection.
      return new RedisConnectionFailureException(text, cause);
    }
    return new NotExecutedException(text, cause);
  }

  /** The exception for an error reply to the login of a new connection. */
  public static DataAccessException ofLogin(String error, Throwable cause) {
    DataAccessException outcome = ofReply(error, cause);
    return outcome == null ? new RedisConnectionFailureException(error, cause) : outcome;
  }

  /** The same for the failure of a login that we sent ourselves. */
  static DataAccessException ofLogin(DataAccessException failure) {
    if (failure instanceof RedisSystemException) {
      return ofLogin(failure.getMessage(), failure);
    }
    return failure instanceof UnknownOutcomeException ? unsent(failure) : failure;
  }

  /** Whether {@code failure} is the proxy's error for this cause, such as "pool timeout". */
  public static boolean hasCause(Throwable failure, String cause) {
    boolean isOurs =
        failure instanceof NotExecutedException
            || failure instanceof UnknownOutcomeException
            || failure instanceof RefusedException;
    return isOurs && String.valueOf(failure.getMessage()).startsWith(cause);
  }

  /** It goes by the name of the exception, since Lettuce need not be there. */
  public static boolean isLettucesFailureToConnect(Throwable failure) {
    return Stream.iterate(failure, Objects::nonNull, Throwable::getCause)
        .anyMatch(it -> it.getClass().getName().equals("io.lettuce.core.RedisConnectionException"));
  }

  /** For a command that never left this process. */
  public static NotExecutedException unsent(Throwable cause) {
    return new NotExecutedException("not sent to the redonce proxy: " + reason(cause), cause);
  }

  /** For a command that the proxy may have got, and that may be a write. */
  public static UnknownOutcomeException unanswered(Throwable cause) {
    return unknown(noReply(cause), cause);
  }

  /** For the command of this name, which the proxy may have got. */
  public static DataAccessException unanswered(String command, Throwable cause) {
    return Reads.includes(command)
        ? new NotExecutedException(noReply(cause), cause)
        : unanswered(cause);
  }

  /** For a call of several commands, of which one has failed and others may have run. */
  public static UnknownOutcomeException partial(Throwable cause) {
    return unknown("a part of the call may have run, and another failed: " + reason(cause), cause);
  }

  /** The same failure, with no cause for which a retry policy would repeat the whole pipeline. */
  public static RedisPipelineException ofPipeline(RedisPipelineException failure) {
    return failure.contains(RedisConnectionFailureException.class)
            || failure.contains(QueryTimeoutException.class)
        ? new RedisPipelineException(partial(failure), failure.getPipelineResult())
        : failure;
  }

  /** Retry policies look through causes, so none of Spring's exceptions may be among them. */
  private static UnknownOutcomeException unknown(String message, Throwable failure) {
    Throwable kept = failure;
    for (Throwable cause = failure; cause != null; cause = cause.getCause()) {
      if (cause instanceof DataAccessException) {
        kept = cause.getCause();
      }
    }
    return new UnknownOutcomeException(message, kept);
  }

  private static String noReply(Throwable cause) {
    return "no reply from the redonce proxy: " + reason(cause);
  }

  private static String reason(Throwable failure) {
    Throwable root = NestedExceptionUtils.getMostSpecificCause(failure);
    return root.getMessage() == null ? root.getClass().getSimpleName() : root.getMessage();
  }
}
