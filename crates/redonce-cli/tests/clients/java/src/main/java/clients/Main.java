package clients;

/** Runs one story with one client. Arguments: the story, the port. */
public final class Main {
  private Main() {}

  /** Exits as soon as the story ends or fails, whatever threads its client has left. */
  public static void main(String[] args) {
    try {
      run(args[0], Integer.parseInt(args[1]));
    } catch (Exception | AssertionError failure) {
      failure.printStackTrace();
      System.exit(1);
    }
    System.exit(0);
  }

  private static void run(String story, int port) throws Exception {
    switch (story) {
      case "jedis-shop" -> new JedisShop(Setups.jedis(port)).run();
      case "jedis-hop" -> Hop.cut(Setups.jedis(port));
      case "lettuce-shop" -> new LettuceShop(LettuceSetup.client(port)).run();
      case "lettuce-hop" -> Hop.cut(LettuceSetup.client(port));
      case "older-lettuce-shop" -> new LettuceShop(LettuceSetup.older(port)).run();
      case "older-lettuce-hop" -> Hop.cut(LettuceSetup.older(port));
      case "lettuce-hop-filtering" -> Hop.cut(Resending.lettuceThatFilters(port));
      case "redisson-shop" -> new RedissonShop(Setups.redisson(port)).run();
      case "redisson-hop" -> Hop.cut(Setups.redisson(port));
      case "redisson-hop-commit" -> Hop.cutCommit(Setups.redisson(port));
      case "redisson-hop-default" -> Hop.cut(Resending.redisson(port));
      case "redisson-lock" -> RedissonLocks.lockAndUnlockOnce(Setups.redisson(port));
      case "redisson-lock-default" -> RedissonLocks.lockAndUnlockOnce(Resending.redisson(port));
      case "redisson-watchdog" -> RedissonLocks.outliveLostRenewals(Setups.redisson(port));
      case "sessions" -> PlainSessions.run(port);
      case "sessions-indexed" -> IndexedSessions.run(port);
      default -> throw new IllegalArgumentException("no such story: " + story);
    }
  }
}
