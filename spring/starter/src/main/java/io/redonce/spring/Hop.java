package io.redonce.spring;

import java.time.Duration;
import org.springframework.data.redis.connection.RedisStandaloneConfiguration;

/**
 * How the application reaches its proxy.
 *
 * @param timeout the client's, which outlasts the proxy's deadline
 */
record Hop(RedisStandaloneConfiguration proxy, Duration timeout) {}
