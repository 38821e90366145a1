package io.redonce.spring.jedis;

import java.io.Closeable;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.net.Socket;
import java.net.SocketAddress;
import java.net.SocketException;
import java.net.SocketTimeoutException;
import java.net.StandardProtocolFamily;
import java.net.UnixDomainSocketAddress;
import java.nio.ByteBuffer;
import java.nio.channels.CancelledKeyException;
import java.nio.channels.ClosedSelectorException;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.SocketChannel;
import java.util.concurrent.TimeUnit;

/**
 * A Unix socket, with as much of {@link Socket} as Jedis uses. One thread may read while another
 * writes, and any may close it.
 *
 * <p>Its channel never blocks, since one that does has no timeout and is closed by an interrupt.
 */
final class UnixSocket extends Socket {
  /** The JDK copies all that it is given to a native buffer, which it keeps for the thread. */
  private static final int MOST_BYTES_AT_ONCE = 128 * 1024;

  private final UnixDomainSocketAddress address;
  private final SocketChannel channel;
  private final InputStream input = new Input();
  private final OutputStream output = new Output();
  private volatile Selector readable;

  /** Null until a write has had to wait. */
  private volatile Selector writable;

  private volatile int timeoutMillis;
  private volatile boolean isClosed;

  private UnixSocket(UnixDomainSocketAddress address) throws IOException {
    this.address = address;
    channel = SocketChannel.open(StandardProtocolFamily.UNIX);
  }

  /** Connects at once, or fails. */
  static Socket open(UnixDomainSocketAddress address, int timeoutMillis) throws IOException {
    var socket = new UnixSocket(address);
    try {
      socket.channel.configureBlocking(false);
      if (!socket.channel.connect(address)) {
        throw new SocketException("the proxy takes no connection just now");
      }
      socket.readable = Selector.open();
      socket.channel.register(socket.readable, SelectionKey.OP_READ);
      socket.setSoTimeout(timeoutMillis);
      return socket;
    } catch (IOException failure) {
      socket.close();
      throw failure;
    }
  }

  private final class Input extends InputStream {
    /** The byte that {@link #available} has had to read, if any. */
    private final ByteBuffer ahead = ByteBuffer.allocate(1);

    /** Whether the last read has filled its buffer. If not, to wait first saves a system call. */
    private boolean mayHaveMore;

    @Override
    public int read() throws IOException {
      byte[] one = new byte[1];
      return read(one, 0, 1) < 0 ? -1 : Byte.toUnsignedInt(one[0]);
    }

    @Override
    public int read(byte[] bytes, int offset, int length) throws IOException {
      ByteBuffer target = ByteBuffer.wrap(bytes, offset, Math.min(length, MOST_BYTES_AT_ONCE));
      if (length == 0) {
        return 0;
      } else if (ahead.position() > 0) {
        target.put(ahead.flip());
        ahead.clear();
        return 1;
      }
      int count = mayHaveMore ? channel.read(target) : 0;
      while (count == 0) {
        if (!await(readable, timeoutMillis)) {
          throw new SocketTimeoutException("Read timed out");
        }
        count = channel.read(target);
      }
      mayHaveMore = !target.hasRemaining();
      return count;
    }

    /** Jedis's client-side cache asks this to learn of invalidations. */
    @Override
    public int available() throws IOException {
      channel.read(ahead);
      return ahead.position();
    }
  }

  private final class Output extends OutputStream {
    @Override
    public void write(int one) throws IOException {
      write(new byte[] {(byte) one}, 0, 1);
    }

    @Override
    public void write(byte[] bytes, int offset, int length) throws IOException {
      for (int sent = 0; sent < length; ) {
        int size = Math.min(length - sent, MOST_BYTES_AT_ONCE);
        int count = channel.write(ByteBuffer.wrap(bytes, offset + sent, size));
        if (count == 0) {
          awaitRoom();
        }
        sent += count;
      }
    }
  }

  /**
   * TCP's far larger buffer would take the bytes, and the read after them would time out. So does
   * this, unless the proxy has begun to answer, as it has in a long pipeline of slow commands.
   */
  private void awaitRoom() throws IOException {
    if (!await(writable(), timeoutMillis) && !await(readable, 1)) {
      // Jedis flushes before it closes, which would send a part of its bytes a second time.
      release();
      throw new SocketTimeoutException("Write timed out");
    }
  }

  private synchronized Selector writable() throws IOException {
    if (!channel.isOpen()) {
      throw new SocketException("Socket closed");
    } else if (writable == null) {
      writable = Selector.open();
      channel.register(writable, SelectionKey.OP_WRITE);
    }
    return writable;
  }

  /**
   * Says whether the socket got ready within {@code limit} milliseconds, where 0 is no limit. As on
   * any socket, an interrupt does not end the wait, and the thread keeps it.
   */
  private static boolean await(Selector selector, long limit) throws IOException {
    long began = System.nanoTime();
    boolean isInterrupted = false;
    try {
      for (long left = limit; selector.select(key -> {}, left) == 0; ) {
        isInterrupted |= Thread.interrupted();
        if (limit > 0) {
          left = limit - TimeUnit.NANOSECONDS.toMillis(System.nanoTime() - began);
          if (left <= 0) {
            return false;
          }
        }
      }
      return true;
    } catch (ClosedSelectorException | CancelledKeyException closed) {
      throw new SocketException("Socket closed");
    } finally {
      if (isInterrupted) {
        Thread.currentThread().interrupt();
      }
    }
  }

  @Override
  public InputStream getInputStream() {
    return input;
  }

  @Override
  public OutputStream getOutputStream() {
    return output;
  }

  @Override
  public int getSoTimeout() {
    return timeoutMillis;
  }

  @Override
  public void setSoTimeout(int millis) {
    timeoutMillis = millis;
  }

  @Override
  public SocketAddress getRemoteSocketAddress() {
    return address;
  }

  @Override
  public SocketAddress getLocalSocketAddress() {
    return null;
  }

  @Override
  public boolean isBound() {
    return true;
  }

  @Override
  public boolean isConnected() {
    return true;
  }

  /** A failure does not make it so, or Jedis would connect again in the middle of a transaction. */
  @Override
  public boolean isClosed() {
    return isClosed;
  }

  @Override
  public void close() {
    isClosed = true;
    release();
  }

  /** To close a selector wakes the thread that waits on it. */
  private synchronized void release() {
    for (Closeable part : new Closeable[] {channel, readable, writable}) {
      try {
        if (part != null) {
          part.close();
        }
      } catch (IOException ignored) {
        // It is released all the same.
      }
    }
  }

  @Override
  public String toString() {
    return "UnixSocket[" + address + "]";
  }
}
