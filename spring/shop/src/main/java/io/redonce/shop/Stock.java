package io.redonce.shop;

import java.util.List;
import java.util.Map;
import org.springframework.core.io.ClassPathResource;
import org.springframework.data.redis.core.StringRedisTemplate;
import org.springframework.data.redis.core.script.RedisScript;
import org.springframework.stereotype.Service;

/** The stock of the one item on sale. */
@Service
public class Stock {
  private static final String LEFT = "{sale}:stock";
  private static final String ORDERS = "{sale}:orders";
  private static final RedisScript<Long> DEDUCT =
      RedisScript.of(new ClassPathResource("deduct.lua"), Long.class);

  private final StringRedisTemplate redis;

  Stock(StringRedisTemplate redis) {
    this.redis = redis;
  }

  /** Starts a sale afresh. */
  public void fill(int count) {
    redis.delete(ORDERS);
    redis.opsForValue().set(LEFT, String.valueOf(count));
  }

  /** Takes one item, and says how many are left. */
  public long deduct(String order) {
    return redis.execute(DEDUCT, List.of(LEFT, ORDERS), order);
  }

  /** How often each order has run, by the server's own count. */
  public Map<String, String> runs() {
    return redis.<String, String>opsForHash().entries(ORDERS);
  }
}
