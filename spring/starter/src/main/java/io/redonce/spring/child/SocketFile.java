package io.redonce.spring.child;

import static java.nio.charset.StandardCharsets.US_ASCII;
import static java.nio.file.LinkOption.NOFOLLOW_LINKS;

import java.io.IOException;
import java.net.StandardProtocolFamily;
import java.net.UnixDomainSocketAddress;
import java.nio.channels.ServerSocketChannel;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.attribute.UserPrincipal;
import java.util.Optional;
import java.util.concurrent.ThreadLocalRandom;
import org.apache.commons.logging.Log;
import org.apache.commons.logging.LogFactory;

/** Where one run of a proxy has its Unix socket: in a folder that only this user can write. */
record SocketFile(Path path, UserPrincipal user) {
  private static final Log log = LogFactory.getLog(SocketFile.class);

  /** A new place below {@code parent}, or none if a proxy could not listen there. */
  static Optional<SocketFile> below(Path parent) {
    // The proxy has no such socket on Windows.
    if (!parent.getFileSystem().supportedFileAttributeViews().contains("posix")) {
      return Optional.empty();
    }
    try {
      Path folder = PrivateFolder.in(parent);
      Path path = folder.resolve("%016x.sock".formatted(ThreadLocalRandom.current().nextLong()));
      probe(path);
      return Optional.of(new SocketFile(path, Files.getOwner(folder, NOFOLLOW_LINKS)));
    } catch (IOException | UnsupportedOperationException failure) {
      log.info("The hop to the proxy uses TCP, since no Unix socket can be made: " + failure);
      return Optional.empty();
    }
  }

  /** A path may be too long for a socket, and a file system may have none. */
  private static void probe(Path path) throws IOException {
    if (!US_ASCII.newEncoder().canEncode(path.toString())) {
      throw new IOException("the proxy may spell " + path + " in another encoding");
    }
    try (var socket = ServerSocketChannel.open(StandardProtocolFamily.UNIX)) {
      socket.bind(UnixDomainSocketAddress.of(path));
    }
    Files.delete(path);
  }

  /** None if a cleaner of old files has taken the folder, which another user may then have made. */
  Optional<UnixDomainSocketAddress> address() {
    try {
      return Files.getOwner(path.getParent(), NOFOLLOW_LINKS).equals(user)
          ? Optional.of(UnixDomainSocketAddress.of(path))
          : Optional.empty();
    } catch (IOException gone) {
      return Optional.empty();
    }
  }

  /** A proxy that is killed leaves it behind. */
  void delete() {
    try {
      Files.deleteIfExists(path);
    } catch (IOException failure) {
      log.debug("The proxy's socket can't be deleted", failure);
    }
  }
}
