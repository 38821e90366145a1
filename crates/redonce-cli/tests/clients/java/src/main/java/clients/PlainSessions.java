package clients;

import static clients.Cues.lose;
import static org.assertj.core.api.Assertions.assertThat;

import org.springframework.context.annotation.Configuration;
import org.springframework.session.Session;
import org.springframework.session.SessionRepository;
import org.springframework.session.data.redis.RedisSessionRepository;
import org.springframework.session.data.redis.config.annotation.web.http.EnableRedisHttpSession;

/** Spring Session's default repository, with lost replies. */
@Configuration(proxyBeanMethods = false)
@EnableRedisHttpSession(redisNamespace = SessionContext.NAMESPACE)
class PlainSessions {
  static void run(int port) throws Exception {
    try (var context = SessionContext.start(PlainSessions.class, port)) {
      visit(context.getBean(RedisSessionRepository.class));
    }
  }

  /** A visitor fills a cart, logs in and logs out. */
  static <S extends Session> void visit(SessionRepository<S> sessions) throws Exception {
    S fresh = sessions.createSession();
    fresh.setAttribute("cart", "kettle");
    lose("sessionAttr:cart", () -> sessions.save(fresh));

    // A login renames the session's key, which would fail if it ran twice.
    S known = sessions.findById(fresh.getId());
    String id = known.changeSessionId();
    lose("RENAME", () -> sessions.save(known));
    assertThat(sessions.findById(fresh.getId())).isNull();
    assertThat(sessions.findById(id).<String>getAttribute("cart")).isEqualTo("kettle");

    lose("DEL", () -> sessions.deleteById(id));
    assertThat(sessions.findById(id)).isNull();
  }
}
