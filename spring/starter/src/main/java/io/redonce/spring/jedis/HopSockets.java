package io.redonce.spring.jedis;

import java.io.IOException;
import java.net.Socket;
import java.net.UnixDomainSocketAddress;
import java.util.Optional;
import java.util.function.Supplier;
import org.apache.commons.logging.Log;
import org.apache.commons.logging.LogFactory;
import redis.clients.jedis.DefaultJedisSocketFactory;
import redis.clients.jedis.HostAndPort;
import redis.clients.jedis.JedisClientConfig;

/**
 * Connects Jedis to its proxy by a Unix socket, or else by TCP. Each call has a connection to
 * itself, so the kernel's work on the hop is most of what the proxy costs it.
 *
 * <p>Jedis casts its socket factory to the class that this extends.
 */
final class HopSockets extends DefaultJedisSocketFactory {
  private static final Log log = LogFactory.getLog(HopSockets.class);

  private final Supplier<Optional<UnixDomainSocketAddress>> unixAddress;
  private final int timeoutMillis;

  HopSockets(
      Supplier<Optional<UnixDomainSocketAddress>> unixAddress,
      HostAndPort tcpAddress,
      JedisClientConfig settings) {
    super(tcpAddress, settings);
    this.unixAddress = unixAddress;
    timeoutMillis = settings.getSocketTimeoutMillis();
  }

  @Override
  public Socket createSocket() {
    Optional<UnixDomainSocketAddress> address = unixAddress.get();
    if (address.isPresent()) {
      try {
        return UnixSocket.open(address.get(), timeoutMillis);
      } catch (IOException failure) {
        log.debug("The proxy's Unix socket can't be reached, so TCP is tried: " + failure);
      }
    }
    return super.createSocket();
  }
}
