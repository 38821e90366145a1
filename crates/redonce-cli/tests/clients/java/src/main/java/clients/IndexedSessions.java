package clients;

import static clients.Cues.lose;
import static org.assertj.core.api.Assertions.assertThat;
import static org.springframework.session.FindByIndexNameSessionRepository.PRINCIPAL_NAME_INDEX_NAME;

import java.time.Duration;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import org.springframework.context.annotation.Configuration;
import org.springframework.context.event.EventListener;
import org.springframework.session.FindByIndexNameSessionRepository;
import org.springframework.session.Session;
import org.springframework.session.data.redis.RedisIndexedSessionRepository;
import org.springframework.session.data.redis.config.annotation.web.http.EnableRedisIndexedHttpSession;
import org.springframework.session.events.AbstractSessionEvent;

/** Spring Session's indexed repository, which turns keyspace events on and listens to them. */
@Configuration(proxyBeanMethods = false)
@EnableRedisIndexedHttpSession(redisNamespace = SessionContext.NAMESPACE)
class IndexedSessions {
  private final BlockingQueue<AbstractSessionEvent> events = new LinkedBlockingQueue<>();

  static void run(int port) throws Exception {
    try (var context = SessionContext.start(IndexedSessions.class, port)) {
      var sessions = context.getBean(RedisIndexedSessionRepository.class);
      context.getBean(IndexedSessions.class).endEachWay(sessions);
      PlainSessions.visit(sessions);
    }
  }

  @EventListener
  void hear(AbstractSessionEvent event) {
    events.add(event);
  }

  private <S extends Session> void endEachWay(FindByIndexNameSessionRepository<S> sessions)
      throws Exception {
    String desk = logIn(sessions);
    String phone = logIn(sessions);
    assertThat(sessions.findByPrincipalName("ada")).containsOnlyKeys(desk, phone);

    lose("DEL", () -> sessions.deleteById(desk));
    expect("SessionDeletedEvent", desk);
    assertThat(sessions.findByPrincipalName("ada")).containsOnlyKeys(phone);

    S idle = sessions.findById(phone);
    idle.setMaxInactiveInterval(Duration.ofSeconds(1));
    lose("maxInactiveInterval", () -> sessions.save(idle));
    expect("SessionExpiredEvent", phone);
    assertThat(sessions.findByPrincipalName("ada")).isEmpty();
  }

  private <S extends Session> String logIn(FindByIndexNameSessionRepository<S> sessions)
      throws Exception {
    S session = sessions.createSession();
    session.setAttribute(PRINCIPAL_NAME_INDEX_NAME, "ada");
    // A second PUBLISH would be a second event.
    lose("PUBLISH", () -> sessions.save(session));
    expect("SessionCreatedEvent", session.getId());
    return session.getId();
  }

  private void expect(String kind, String id) throws InterruptedException {
    AbstractSessionEvent event = events.take();
    assertThat(event.getClass().getSimpleName()).isEqualTo(kind);
    assertThat(event.getSessionId()).isEqualTo(id);
  }
}
