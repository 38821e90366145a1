package io.redonce.spring;

import io.lettuce.core.LettuceFutures;
import io.lettuce.core.RedisCommandExecutionException;
import io.lettuce.core.RedisException;
import io.lettuce.core.api.StatefulRedisConnection;
import io.lettuce.core.codec.ByteArrayCodec;
import io.lettuce.core.output.CommandOutput;
import io.lettuce.core.protocol.CommandArgs;
import io.lettuce.core.protocol.ProtocolKeyword;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Deque;
import java.util.List;
import java.util.concurrent.TimeUnit;
import org.springframework.data.redis.RedisSystemException;

/** A {@link Line} on Lettuce. */
record LettuceLine(StatefulRedisConnection<byte[], byte[]> connection, Duration timeout)
    implements Line {

  @Override
  public Object call(String command, byte[]... arguments) {
    var words = new CommandArgs<>(ByteArrayCodec.INSTANCE).addValues(arguments);
    try {
      var reply = connection.async().dispatch(new Name(command), new AnyReply(), words);
      return LettuceFutures.awaitOrCancel(reply, timeout.toMillis(), TimeUnit.MILLISECONDS);
    } catch (RedisCommandExecutionException rejection) {
      throw new RedisSystemException(rejection.getMessage(), rejection);
    } catch (RedisException failure) {
      throw Outcomes.unanswered(failure);
    }
  }

  @Override
  public boolean isUsable() {
    return connection.isOpen();
  }

  @Override
  public void close() {
    connection.closeAsync();
  }

  private record Name(String name) implements ProtocolKeyword {
    @Override
    public byte[] getBytes() {
      return Words.bytes(name);
    }

    @Override
    public String toString() {
      return name;
    }
  }

  /** Any reply, in the shape that RESP2 gives it. Lettuce's own outputs each expect one shape. */
  private static final class AnyReply extends CommandOutput<byte[], byte[], Object> {
    private record Open(List<Object> items, int size) {}

    /** The lists that still lack items, the innermost first. */
    private final Deque<Open> open = new ArrayDeque<>();

    AnyReply() {
      super(ByteArrayCodec.INSTANCE, null);
    }

    @Override
    public void set(ByteBuffer bytes) {
      add(bytes == null ? null : codec.decodeValue(bytes));
    }

    @Override
    public void set(long number) {
      add(number);
    }

    @Override
    public void set(double number) {
      add(Words.bytes(number));
    }

    @Override
    public void set(boolean truth) {
      add(truth ? 1L : 0L);
    }

    @Override
    public void multi(int size) {
      List<Object> items = size < 0 ? null : new ArrayList<>();
      add(items);
      if (size > 0) {
        open.push(new Open(items, size));
      }
    }

    private void add(Object value) {
      Open list = open.peek();
      if (list == null) {
        output = value;
        return;
      }
      list.items().add(value);
      if (list.items().size() == list.size()) {
        open.pop();
      }
    }
  }
}
