package io.redonce.spring.child;

import static java.nio.file.LinkOption.NOFOLLOW_LINKS;

import java.io.IOException;
import java.nio.file.FileAlreadyExistsException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.attribute.AclEntry;
import java.nio.file.attribute.AclEntryFlag;
import java.nio.file.attribute.AclEntryPermission;
import java.nio.file.attribute.AclEntryType;
import java.nio.file.attribute.AclFileAttributeView;
import java.nio.file.attribute.PosixFilePermission;
import java.nio.file.attribute.PosixFilePermissions;
import java.nio.file.attribute.UserPrincipal;
import java.util.List;
import java.util.Set;
import org.apache.commons.logging.Log;
import org.apache.commons.logging.LogFactory;

/** A folder that only this user can write, inside one that all users may share. */
final class PrivateFolder {
  private static final Log log = LogFactory.getLog(PrivateFolder.class);
  private static final Set<PosixFilePermission> OWNER_ONLY =
      PosixFilePermissions.fromString("rwx------");
  private static final int NAMES = 10;

  private PrivateFolder() {}

  /** Finds or makes it. Anyone can foresee its name, so one that is not ours is passed over. */
  static Path in(Path parent) throws IOException {
    if (!Files.isDirectory(parent)) {
      Files.createDirectories(parent);
    }
    UserPrincipal user = user(parent);
    String name = "redonce-" + user.getName().replaceAll("[^\\w.-]", "_");
    for (int count = 0; count < NAMES; count++) {
      Path folder = parent.resolve(count == 0 ? name : name + "-" + count);
      if (claim(folder, user)) {
        return folder;
      }
      log.warn("redonce does not use " + folder + ", which is not private");
    }
    throw new IOException(name + " and the names after it are taken, and are not private");
  }

  /** Who owns the files that this process makes. In a container, {@code user.name} may not say. */
  private static UserPrincipal user(Path parent) throws IOException {
    Path probe = Files.createTempFile(parent, "redonce", null);
    try {
      return Files.getOwner(probe);
    } finally {
      Files.delete(probe);
    }
  }

  private static boolean claim(Path folder, UserPrincipal user) throws IOException {
    boolean isPosix = folder.getFileSystem().supportedFileAttributeViews().contains("posix");
    try {
      if (isPosix) {
        Files.createDirectory(folder, PosixFilePermissions.asFileAttribute(OWNER_ONLY));
      } else {
        Files.createDirectory(folder);
      }
    } catch (FileAlreadyExistsException exists) {
      // It is judged as a new one is.
    }
    if (!Files.isDirectory(folder, NOFOLLOW_LINKS)
        || !Files.getOwner(folder, NOFOLLOW_LINKS).equals(user)) {
      return false;
    }
    if (isPosix) {
      Set<PosixFilePermission> granted = Files.getPosixFilePermissions(folder, NOFOLLOW_LINKS);
      return !granted.contains(PosixFilePermission.GROUP_WRITE)
          && !granted.contains(PosixFilePermission.OTHERS_WRITE);
    }
    // On Windows it would otherwise grant whatever its parent does.
    AclEntry onlyUser =
        AclEntry.newBuilder()
            .setType(AclEntryType.ALLOW)
            .setPrincipal(user)
            .setPermissions(AclEntryPermission.values())
            .setFlags(AclEntryFlag.DIRECTORY_INHERIT, AclEntryFlag.FILE_INHERIT)
            .build();
    Files.getFileAttributeView(folder, AclFileAttributeView.class).setAcl(List.of(onlyUser));
    return true;
  }
}
