//! TLS, with a private CA and client certificates.

use std::{fs, path::Path};

use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use redis::AsyncCommands;
use redonce::{Client, Config, ConfigBuilder};
use redonce_testkit::{Fault, Server, ServerBuilder, eventually, free_port};

use crate::{
    pki::{issue, serve},
    support::*,
};

#[tokio::test]
async fn a_write_runs_once_when_a_reset_strikes_in_the_middle_of_a_long_flush() {
    let folder = tempfile::tempdir().unwrap();
    issue(folder.path());
    let (file, (server, relay)) = (|name| folder.path().join(name), serve(folder.path()));
    let client = client(format!("rediss://{}", relay.addr()), |config| {
        let config = patient(config).tls_ca_file(file("ca.pem")).tls_server_name("localhost");
        config.tls_cert_file(file("leaf.pem")).tls_key_file(file("leaf.key"))
    });
    let long_read = format!("GET {}", "k".repeat(4 << 20));
    // A ledger that is settled has only seconds left.
    let lasts = |key: &&String| server.query::<i64>(&format!("TTL {key}")) > 10;
    let unsettled = || ledgers(&server).iter().filter(lasts).count();

    for round in 1..=60 {
        let () = query(&client, "DEL warm").await.unwrap();
        eventually("the last round is settled", || unsettled() == 1).await;
        relay.inject(Fault::HalveRequest, "");
        let (write, read) = (spawn::<i64>(&client, "INCR n"), spawn::<()>(&client, &long_read));

        assert_eq!(write.await.unwrap().unwrap(), round);
        read.await.unwrap().unwrap();
    }
    assert_eq!((server.get("n"), relay.faults()), (60, 60));
}

#[tokio::test]
async fn certificates_can_be_given_as_text_which_is_never_shown() {
    let folder = tempfile::tempdir().unwrap();
    issue(folder.path());
    let (_server, relay) = serve(folder.path());
    let text = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    let with_texts = |config| {
        let config = patient(config).tls_ca(text("ca.pem")).tls_server_name("localhost");
        config.tls_cert(text("leaf.pem")).tls_key(text("leaf.key"))
    };
    let client = client(format!("rediss://{}", relay.addr()), with_texts);

    assert_eq!(query::<i64>(&client, "INCR n").await.unwrap(), 1);
    assert!(!format!("{0} {0:?}", client.config()).contains("BEGIN"));
    let twice = with_texts(Config::builder("rediss://host")).tls_key_file("leaf.key").build();
    assert!(twice.unwrap_err().to_string().contains("keep one of them"));
}

#[tokio::test]
async fn a_write_runs_once_over_mutual_tls_and_a_wrong_identity_is_named() {
    let [folder, strangers] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    issue(folder.path());
    issue(strangers.path());
    let (file, (server, relay)) = (|name| folder.path().join(name), serve(folder.path()));
    let url = format!("rediss://{}", relay.addr());
    let trusting = |config| {
        patient(config).max_retries(1).tls_ca_file(file("ca.pem")).tls_server_name("localhost")
    };
    let mutual = |config: ConfigBuilder| {
        trusting(config).tls_cert_file(file("leaf.pem")).tls_key_file(file("leaf.key"))
    };

    // As a Windows editor saves them. The server has read its copies by now.
    for name in ["ca.pem", "leaf.pem", "leaf.key"] {
        let text = fs::read_to_string(file(name)).unwrap();
        fs::write(file(name), format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    }
    let mut secure = client(&url, mutual);
    let big = vec![7u8; 3 << 20];
    let () = secure.set("big", &big).await.unwrap();
    assert_eq!(secure.get::<_, Vec<u8>>("big").await.unwrap(), big);
    relay.inject(Fault::CutReply, "");
    assert_eq!(
        (query::<i64>(&secure, "INCR n").await.unwrap(), server.get("n"), relay.faults()),
        (1, 1, 1)
    );
    assert_eq!(query::<Option<String>>(&secure, "BLPOP q 0.01").await.unwrap(), None);

    for (wrong, named) in [
        (client(&url, |config| mutual(config).tls_server_name("elsewhere")), "not valid for name"),
        (
            client(&url, |config| mutual(config).tls_ca_file(strangers.path().join("ca.pem"))),
            "invalid peer certificate",
        ),
        (client(&url, trusting), "connect failed"),
    ] {
        let error = failure(&wrong, "PING").await;
        assert!(error.to_string().contains(named), "{error}");
    }
    let error =
        Client::new(mutual(Config::builder(&url)).tls_key_file(file("ca.pem")).build().unwrap())
            .unwrap_err();
    assert!(error.to_string().contains("`tls.key_file`"), "{error}");
}

/// A server that also speaks TLS on `port`, with `leaf.pem` and `leaf.key` of `folder`.
fn serve_tls(builder: ServerBuilder, folder: &Path, port: u16) -> Server {
    builder
        .config(format!("tls-port {port}"))
        .config("tls-auth-clients no")
        .config(format!("tls-ca-cert-file {:?}", folder.join("ca.pem")))
        .config(format!("tls-cert-file {:?}", folder.join("leaf.pem")))
        .config(format!("tls-key-file {:?}", folder.join("leaf.key")))
        .start()
}

#[tokio::test]
async fn sentinels_and_their_nodes_can_differ_in_tls() {
    for tls_sentinel in [false, true] {
        let (folder, [node_port, sentinel_port]) =
            (tempfile::tempdir().unwrap(), [(); 2].map(|()| free_port().unwrap()));
        issue(folder.path());
        let node = serve_tls(Server::builder(), folder.path(), node_port);
        let named = if tls_sentinel { node.addr().port() } else { node_port };
        let watching = format!("sentinel monitor main 127.0.0.1 {named} 1");
        let sentinel =
            serve_tls(Server::builder().sentinel().config(watching), folder.path(), sentinel_port);
        let (scheme, port) = if tls_sentinel {
            ("redis", sentinel_port)
        } else {
            ("rediss", sentinel.addr().port())
        };

        let file = format!(
            "url = '{scheme}://unused'
             timeouts = {{ connect = '1m', command = '1m' }}
             tls = {{ ca_file = {:?}, server_name = 'localhost' }}
             sentinel = {{ master = 'main', nodes = ['127.0.0.1:{port}'], tls = {tls_sentinel} }}",
            folder.path().join("ca.pem"),
        );
        let client = Client::new(Config::from_toml(&file).unwrap()).unwrap();

        assert_eq!((query::<i64>(&client, "INCR n").await.unwrap(), node.get("n")), (1, 1));
    }
}

#[tokio::test]
async fn a_certificate_that_is_refused_comes_with_what_to_do() {
    // The version field of X.509 in DER. Its last byte counts from 0.
    const VERSION_3: [u8; 5] = [0xa0, 3, 2, 1, 2];
    for (is_ca, version, trusted, name, advice) in [
        (IsCa::ExplicitNoCa, 3, "leaf.pem", "localhost", None),
        (IsCa::ExplicitNoCa, 3, "ca.pem", "localhost", Some("`tls.ca_file`")),
        (IsCa::ExplicitNoCa, 3, "leaf.pem", "elsewhere", Some("`tls.server_name`")),
        (IsCa::Ca(BasicConstraints::Unconstrained), 3, "leaf.pem", "localhost", Some("CA:FALSE")),
        (IsCa::NoCa, 1, "ca.pem", "localhost", Some("subjectAltName")),
    ] {
        let (folder, port) = (tempfile::tempdir().unwrap(), free_port().unwrap());
        let (file, key) = (|name| folder.path().join(name), KeyPair::generate().unwrap());
        issue(folder.path());
        let mut params = CertificateParams::new(["localhost".into()]).unwrap();
        params.is_ca = is_ca;
        let mut der = params.self_signed(&key).unwrap().der().to_vec();
        let at = der.windows(5).position(|field| field == VERSION_3).unwrap();
        der[at + 4] = version - 1;
        fs::write(file("leaf.pem"), pem::encode(&pem::Pem::new("CERTIFICATE", der))).unwrap();
        fs::write(file("leaf.key"), key.serialize_pem()).unwrap();
        let _server = serve_tls(Server::builder(), folder.path(), port);

        let config = patient(Config::builder(format!("rediss://127.0.0.1:{port}")))
            .max_retries(0)
            .tls_ca_file(file(trusted))
            .tls_server_name(name);
        let answer =
            query::<String>(&Client::new(config.clone().build().unwrap()).unwrap(), "PING").await;
        match advice {
            None => assert_eq!(answer.unwrap(), "PONG"),
            Some(advice) => {
                let error = answer.unwrap_err().to_string();
                assert!(error.contains(advice), "{error}");
            }
        }

        if version == 1 {
            let ours = config.tls_cert_file(file("leaf.pem")).tls_key_file(file("leaf.key"));
            let error = Client::new(ours.build().unwrap()).unwrap_err().to_string();
            assert!(
                error.contains("`tls.cert_file`") && error.contains("subjectAltName"),
                "{error}"
            );
        }
    }
}
