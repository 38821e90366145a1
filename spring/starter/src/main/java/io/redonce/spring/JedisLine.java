package io.redonce.spring;

import org.springframework.dao.DataAccessException;
import org.springframework.data.redis.RedisSystemException;
import redis.clients.jedis.Jedis;
import redis.clients.jedis.exceptions.JedisConnectionException;
import redis.clients.jedis.exceptions.JedisDataException;

/** A {@link Line} on Jedis. */
record JedisLine(Jedis jedis) implements Line {
  @Override
  public Object call(String command, byte[]... arguments) {
    try {
      return jedis.sendCommand(() -> Words.bytes(command), arguments);
    } catch (JedisDataException error) {
      DataAccessException outcome = Outcomes.ofReply(error.getMessage(), error);
      throw outcome == null ? new RedisSystemException(error.getMessage(), error) : outcome;
    } catch (JedisConnectionException failure) {
      throw Outcomes.unanswered(failure);
    }
  }

  @Override
  public boolean isUsable() {
    return !jedis.isBroken();
  }

  @Override
  public void close() {
    try {
      jedis.close();
    } catch (JedisConnectionException ignored) {
      // It tried to flush, and has closed the socket all the same.
    }
  }
}
