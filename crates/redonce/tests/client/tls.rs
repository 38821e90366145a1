//! TLS, with a private CA and client certificates.

use std::{fs, path::Path};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use redis::AsyncCommands;
use redonce::{Client, Config, ConfigBuilder};
use redonce_testkit::{Fault, Relay, Server, Upstream, free_port};

use crate::support::*;

/// Writes `ca.pem`, and a certificate for `localhost` as `leaf.pem` and `leaf.key`.
fn issue(folder: &Path) {
    let mut ca = CertificateParams::default();
    ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    ca.distinguished_name.push(DnType::CommonName, "test CA");
    let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let leaf = CertificateParams::new(["localhost".into()]).unwrap().signed_by(&key, &ca).unwrap();
    for (name, pem) in
        [("ca.pem", ca.pem()), ("leaf.pem", leaf.pem()), ("leaf.key", key.serialize_pem())]
    {
        fs::write(folder.join(name), pem).unwrap();
    }
}

#[tokio::test]
async fn a_write_runs_once_over_mutual_tls_and_a_wrong_identity_is_named() {
    let [folder, strangers] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    issue(folder.path());
    issue(strangers.path());
    let (file, port) = (|name| folder.path().join(name), free_port().unwrap());
    let server = Server::builder()
        .config(format!("tls-port {port}"))
        .config(format!("tls-ca-cert-file {:?}", file("ca.pem")))
        .config(format!("tls-cert-file {:?}", file("leaf.pem")))
        .config(format!("tls-key-file {:?}", file("leaf.key")))
        .start();
    let relay = Relay::start(Upstream::Tcp("127.0.0.1".into(), port)).unwrap();
    let url = format!("rediss://{}", relay.addr());
    let trusting = |config| {
        patient(config).max_retries(1).tls_ca_file(file("ca.pem")).tls_server_name("localhost")
    };
    let mutual = |config: ConfigBuilder| {
        trusting(config).tls_cert_file(file("leaf.pem")).tls_key_file(file("leaf.key"))
    };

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
