//! TLS on a listener.

use std::path::Path;

use redis::AsyncCommands;
use redonce::{Client, Config, Writes};
use redonce_testkit::eventually;

use crate::{pki, proxy::PATIENT, sidecar::Sidecar};

/// A plain client that trusts the CA in one folder, and may have the certificate in another.
fn client(proxy: &Sidecar, trusted: &Path, own: Option<&Path>) -> Client {
    let minute = std::time::Duration::from_secs(60);
    let config = Config::builder(format!("rediss://{}", proxy.listeners[0]));
    let config = config.connect_timeout(minute).command_timeout(minute).max_retries(0);
    let mut config = config.writes(Writes::AtMostOnce).tls_ca_file(trusted.join("ca.pem"));
    if let Some(own) = own {
        config = config.tls_cert_file(own.join("leaf.pem")).tls_key_file(own.join("leaf.key"));
    }
    Client::new(config.tls_server_name("localhost").build().unwrap()).unwrap()
}

#[tokio::test]
async fn a_listener_asks_for_certificates_and_follows_its_own() {
    let folders = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let [old, new, live] = folders.each_ref().map(|folder| folder.path());
    [old, new].into_iter().for_each(pki::issue);
    let all = ["ca.pem", "leaf.pem", "leaf.key"];
    pki::replace(live, old, &all);
    let ((_server, relay), [ca, cert, key]) = (pki::serve(old), all.map(|name| live.join(name)));
    let settings = format!(
        "{PATIENT}tls = {{ ca_file = {:?}, cert_file = {:?}, key_file = {:?}, server_name = 'localhost' }}
         [[proxy.listeners]]
         listen = '0'
         tls = {{ cert_file = {cert:?}, key_file = {key:?}, client_ca_file = {ca:?} }}",
        old.join("ca.pem"), old.join("leaf.pem"), old.join("leaf.key"),
    );
    let proxy = Sidecar::start(&format!("rediss://{}", relay.addr()), &settings);
    let (mut first, big) = (client(&proxy, old, Some(old)), vec![7_u8; 8 << 20]);

    let () = first.set("big", &big).await.unwrap();
    assert!(first.get::<_, Vec<u8>>("big").await.unwrap() == big);
    for stranger in [None, Some(new)] {
        client(&proxy, old, stranger).ready().await.unwrap_err();
    }
    let _plain = proxy.first_client().send("PING").stream.try_clone();
    eventually("they are counted", || proxy.metric("redonce_proxy_refusals") >= 3).await;
    assert!(proxy.log().contains("TLS handshake failed"));

    pki::replace(live, new, &all[..2]);
    client(&proxy, old, Some(old)).ready().await.unwrap();
    pki::replace(live, new, &all);
    client(&proxy, new, Some(new)).ready().await.unwrap();
    client(&proxy, new, Some(old)).ready().await.unwrap_err();
    assert_eq!(first.incr::<_, _, i64>("n", 1).await.unwrap(), 1);

    let result = proxy.reload(&settings.replace(&format!("{key:?}"), &format!("{ca:?}"))).await;
    assert!(result.contains("`proxy.listeners.tls.key_file`"), "{result}");
}
