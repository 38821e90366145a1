//! Certificates for tests, and a server that asks for one.

use std::{fs, path::Path};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use redonce_testkit::{Relay, Server, Upstream, free_port};

/// Writes `ca.pem`, and a certificate for `localhost` as `leaf.pem` and `leaf.key`.
pub(crate) fn issue(folder: &Path) {
    let mut ca = CertificateParams::default();
    ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    ca.distinguished_name.push(DnType::CommonName, folder.display().to_string());
    let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let leaf = CertificateParams::new(["localhost".into()]).unwrap().signed_by(&key, &ca).unwrap();
    for (name, pem) in
        [("ca.pem", ca.pem()), ("leaf.pem", leaf.pem()), ("leaf.key", key.serialize_pem())]
    {
        fs::write(folder.join(name), pem).unwrap();
    }
}

/// A server with the certificates in `folder`, and a relay to its TLS port.
pub(crate) fn serve(folder: &Path) -> (Server, Relay) {
    let port = free_port().unwrap();
    let server = Server::builder()
        .config(format!("tls-port {port}"))
        .config(format!("tls-ca-cert-file {:?}", folder.join("ca.pem")))
        .config(format!("tls-cert-file {:?}", folder.join("leaf.pem")))
        .config(format!("tls-key-file {:?}", folder.join("leaf.key")))
        .start();
    (server, Relay::start(Upstream::Tcp("127.0.0.1".into(), port)).unwrap())
}

/// Puts the files of `from` in place of those in `to`, one by one.
pub(crate) fn replace(to: &Path, from: &Path, names: &[&str]) {
    names
        .iter()
        .for_each(|name| fs::write(to.join(name), fs::read(from.join(name)).unwrap()).unwrap());
}
