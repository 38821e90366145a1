package io.redonce.spring;

import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Optional;
import org.springframework.dao.DataAccessException;

/**
 * One connection factory's way through a proxy.
 *
 * @param name the factory's bean name
 * @param child empty for a proxy that runs by itself
 */
record Route(String name, Rerouted factory, Hop hop, Optional<ChildProxy> child) {
  /** What an operator wants to know. It has an {@code error} if Redis does not answer this way. */
  Map<String, Object> examine() {
    Map<String, Object> facts = new LinkedHashMap<>();
    facts.put("proxy", hop.proxy().getHostName() + ":" + hop.proxy().getPort());
    child.ifPresent(it -> facts.put("pid", it.pid()));
    child.ifPresent(it -> facts.put("restarts", it.restarts()));
    try {
      factory.lines().call("PING");
    } catch (DataAccessException failure) {
      facts.put("error", failure.getMessage());
    }
    return facts;
  }

  void close() {
    factory.destroy();
    child.ifPresent(ChildProxy::close);
  }
}
