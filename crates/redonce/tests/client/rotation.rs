//! Passwords, tokens and certificates that change under a running client.

use std::{
    fs,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use futures_util::{Stream, stream};
use redis::{BasicAuth, ErrorKind, RedisResult, StreamingCredentialsProvider};
use redonce::{Cause, Client, Config, Notice, Outcome};
use redonce_testkit::{Fault, Relay, Server, eventually};
use tokio::sync::mpsc;

use crate::{pki, support::*};

/// Writes through both guards until it is told to stop. Any failure fails the test.
struct Load {
    stop: Arc<AtomicBool>,
    tasks: Vec<tokio::task::JoinHandle<i64>>,
}

impl Load {
    fn start(client: &Client) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let task = |number| {
            let (client, stop) = (client.clone(), stop.clone());
            tokio::spawn(async move {
                let (large, mut count) = (format!("SET large {}", "x".repeat(40_000)), 0);
                while !stop.load(Relaxed) {
                    count += 1;
                    assert_eq!(
                        query::<i64>(&client, &format!("INCR n{number}")).await.unwrap(),
                        count
                    );
                    if number == 0 {
                        let () = query(&client, &large).await.unwrap();
                    }
                }
                count
            })
        };
        Self { tasks: (0..8).map(task).collect(), stop }
    }

    async fn finish(self, server: &Server) {
        self.stop.store(true, Relaxed);
        for (number, task) in self.tasks.into_iter().enumerate() {
            assert_eq!(task.await.unwrap(), server.get(&format!("n{number}")));
        }
    }
}

#[tokio::test]
async fn no_call_fails_while_the_password_and_the_certificates_are_replaced_and_revoked() {
    let folders = [(); 4].map(|()| tempfile::tempdir().unwrap());
    let [old, new, ours, theirs] = folders.each_ref().map(|folder| folder.path());
    [old, new].into_iter().for_each(pki::issue);
    let (all, leaf) = (["ca.pem", "leaf.pem", "leaf.key"], ["leaf.pem", "leaf.key"]);
    [ours, theirs].into_iter().for_each(|folder| pki::replace(folder, old, &all));
    let (server, relay) = pki::serve(theirs);
    server.run("ACL SETUSER shop on >old ~* +@all");
    fs::write(ours.join("password"), "old\n").unwrap();
    let with = |folder: &std::path::Path, retries| {
        client(format!("rediss://shop@{}", relay.addr()), |config| {
            let config =
                patient(config).max_retries(retries).password_file(folder.join("password"));
            let config = config.tls_ca_file(ours.join("ca.pem")).tls_server_name("localhost");
            config.tls_cert_file(folder.join("leaf.pem")).tls_key_file(folder.join("leaf.key"))
        })
    };
    let trust = |name: &str, roots: &[&std::path::Path]| {
        let roots: String =
            roots.iter().map(|it| fs::read_to_string(it.join("ca.pem")).unwrap()).collect();
        [ours.join("ca.pem"), theirs.join(name)]
            .iter()
            .for_each(|it| fs::write(it, &roots).unwrap());
        // This has the server read its own certificate again too.
        server.run(&format!("CONFIG SET tls-ca-cert-file {}", theirs.join(name).display()));
    };
    let client = with(ours, 10);
    let cuts = async || {
        let before = client.stats().reconnects;
        eventually("it has reconnected", || client.stats().reconnects >= before + 5).await;
    };
    relay.inject_randomly(&[Fault::CutReply], "", 0.02, 7);
    let load = Load::start(&client);

    cuts().await;
    trust("both.pem", &[old, new]);
    server.run("ACL SETUSER shop >new");
    // Half-written: an empty password, and a certificate without its key.
    fs::write(ours.join("password"), "").unwrap();
    pki::replace(ours, new, &leaf[..1]);
    cuts().await;
    pki::replace(ours, new, &leaf);
    pki::replace(theirs, new, &leaf);
    fs::write(ours.join("password"), "new\r\n").unwrap();
    trust("new.pem", &[new]);
    server.run("ACL SETUSER shop <old");
    cuts().await;
    load.finish(&server).await;

    assert!(client.stats().recovered > 0 && relay.faults() >= 15);
    relay.heal();
    [(old, "new"), (new, "old")]
        .iter()
        .for_each(|it| fs::write(it.0.join("password"), it.1).unwrap());
    assert_ended(
        &with(old, 0).ready().await.unwrap_err(),
        Outcome::NotExecuted,
        Cause::ConnectFailed,
    );
    assert_ended(
        &with(new, 0).ready().await.unwrap_err(),
        Outcome::NotExecuted,
        Cause::Authentication,
    );
}

#[tokio::test]
async fn a_password_that_is_revoked_on_its_way_is_read_again() {
    let (server, file) = (Server::start(), tempfile::NamedTempFile::new().unwrap());
    let relay = Relay::to(&server).await;
    server.run("ACL SETUSER shop on >old ~* +@all");
    fs::write(&file, "old").unwrap();
    let client = client(relay.url(), |it| patient(it).username("shop").password_file(file.path()));
    server.run("ACL SETUSER shop <old >new");
    server.freeze();

    let call = spawn::<i64>(&client, "INCR n");
    eventually("the old password is sent", || relay.requests() == 1).await;
    fs::write(&file, "new").unwrap();
    server.thaw();

    assert_eq!((call.await.unwrap().unwrap(), relay.accepted()), (1, 2));
}

/// Gives what the test sends it.
struct Tokens(Mutex<Option<mpsc::UnboundedReceiver<RedisResult<BasicAuth>>>>);

impl StreamingCredentialsProvider for Tokens {
    fn subscribe(&self) -> Pin<Box<dyn Stream<Item = RedisResult<BasicAuth>> + Send>> {
        let mut tokens = self.0.lock().unwrap().take().expect("a client subscribes once");
        Box::pin(stream::poll_fn(move |cx| tokens.poll_recv(cx)))
    }
}

fn provided(url: String) -> (Client, mpsc::UnboundedSender<RedisResult<BasicAuth>>) {
    let (tokens, receiver) = mpsc::unbounded_channel();
    let provider = Tokens(Some(receiver).into());
    (client(url, |config| patient(config).max_retries(0).credentials_provider(provider)), tokens)
}

fn token(user: &str) -> RedisResult<BasicAuth> {
    Ok(BasicAuth::new(user.into(), format!("secret-{user}")))
}

#[tokio::test]
async fn open_connections_log_in_again_with_each_new_token() {
    let server = Server::start();
    let (client, tokens) = provided(format!("{}?protocol=resp3", server.url()));
    let issue = |number| {
        server.run(&format!("ACL SETUSER u{number} on >secret-u{number} ~* &* +@all"));
        tokens.send(token(&format!("u{number}"))).unwrap();
    };
    let logged_in =
        |number| server.query::<String>("CLIENT LIST").matches(&format!("user=u{number} ")).count();
    issue(0);
    let mut subscriber = client.subscriber();
    subscriber.subscribe("news").await.unwrap();
    let (load, heard) =
        (Load::start(&client), tokio::spawn(async move { subscriber.next().await }));
    eventually("both guards have a connection", || logged_in(0) >= 3).await;

    for number in 1..=10 {
        issue(number);
        eventually("all have the new token", || logged_in(number - 1) == 0).await;
        server.run(&format!("ACL DELUSER u{}", number - 1));
        let before = server.calls("exec");
        eventually("large writes go on", || server.calls("exec") > before + 2).await;
    }
    load.finish(&server).await;
    server.run("PUBLISH news hello");

    assert!(matches!(heard.await.unwrap(), Ok(Notice::Message(_))));
    assert_eq!((client.stats().reconnects, client.stats().retries), (0, 0));
}

#[tokio::test]
async fn a_provider_that_fails_is_named_and_its_last_token_stands() {
    let ((logs, _guard), server) = (capture_logs(), Server::start());
    server.run("ACL SETUSER ann on >secret-ann ~* +@all");
    let (client, tokens) = provided(server.url());
    let down = || Err((ErrorKind::Io, "the token service is down").into());

    tokens.send(down()).unwrap();
    let error = failure(&client, "INCR n").await;
    assert!(error.to_string().contains("provider failed: the token service is down"), "{error}");
    tokens.send(token("ann")).unwrap();
    tokens.send(down()).unwrap();
    eventually("both failures are logged", || {
        logs().matches("provider failed error=").count() == 2
    })
    .await;
    client.ready().await.unwrap();

    tokens.send(token("nobody")).unwrap();
    eventually("the refusal is logged", || logs().contains("refused the provider's new")).await;
    assert_eq!(query::<String>(&client, "ACL WHOAMI").await.unwrap(), "ann");
    assert_ended(&client.ready().await.unwrap_err(), Outcome::NotExecuted, Cause::Authentication);
    assert!(!format!("{} {:?}", logs(), client.config()).contains("secret"));

    let twice = Config::builder("redis://:word@host").credentials_provider(Tokens(None.into()));
    assert!(twice.build().unwrap_err().to_string().contains("keep one of them"));
}

#[tokio::test]
async fn a_password_from_a_pipe_is_read_once() {
    let server = Server::builder().password("word").start();
    let pipe = server.folder().join("pipe");
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let writer = std::thread::spawn({
        let pipe = pipe.clone();
        || fs::write(pipe, "word")
    });

    let client = client(format!("redis://{}", server.addr()), |it| patient(it).password_file(pipe));

    writer.join().unwrap().unwrap();
    client.ready().await.unwrap();
}
