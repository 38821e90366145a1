package clients;

import static io.lettuce.core.ClientOptions.DisconnectedBehavior.REJECT_COMMANDS;

import io.lettuce.core.ClientOptions;
import io.lettuce.core.RedisClient;
import io.lettuce.core.RedisException;
import io.lettuce.core.protocol.CommandHandler;
import io.lettuce.core.resource.ClientResources;
import io.lettuce.core.resource.NettyCustomizer;
import io.netty.channel.Channel;
import java.util.List;

/** Lettuce, set up as docs/proxy.md says. */
final class LettuceSetup {
  private LettuceSetup() {}

  static RedisClient client(int port) {
    RedisClient client = RedisClient.create("redis://127.0.0.1:" + port + "?timeout=5s");
    client.setOptions(ClientOptions.builder().disconnectedBehavior(REJECT_COMMANDS).build());
    return client;
  }

  /** For the versions that resend even so. */
  static RedisClient older(int port) {
    ClientResources resources =
        ClientResources.builder()
            .nettyCustomizer(
                new NettyCustomizer() {
                  @Override
                  public void afterChannelInitialized(Channel channel) {
                    var unanswered = channel.pipeline().get(CommandHandler.class).getStack();
                    channel
                        .closeFuture()
                        .addListener(
                            closed ->
                                List.copyOf(unanswered)
                                    .forEach(
                                        command ->
                                            command.completeExceptionally(
                                                new RedisException("Outcome unknown"))));
                  }
                })
            .build();
    return RedisClient.create(resources, "redis://127.0.0.1:" + port + "?timeout=5s");
  }
}
