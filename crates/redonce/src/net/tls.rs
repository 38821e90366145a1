//! TLS, through rustls.

use std::{fmt::Display, io, path::Path, sync::Arc};

use socket2::SockRef;
use tokio::net::TcpStream;
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{
        ClientConfig, RootCertStore,
        crypto::{CryptoProvider, aws_lc_rs},
        pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    },
};

use super::conn::Stream;
use crate::config::{ConfigError, ServerSettings};

#[derive(Clone)]
pub(super) struct Tls {
    connector: TlsConnector,
    server_name: Option<ServerName<'static>>,
}

impl Tls {
    pub(super) fn new(settings: &ServerSettings) -> Result<Self, ConfigError> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &settings.ca_file {
            Some(path) => certificates("tls.ca_file", path)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        if roots.is_empty() {
            let remedy = "found no root certificate to trust: point this at your CA's PEM file";
            return Err(ConfigError::new("tls.ca_file", remedy));
        }

        let provider = CryptoProvider::get_default().cloned();
        let provider = provider.unwrap_or_else(|| aws_lc_rs::default_provider().into());
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| ConfigError::new("url", error.to_string()))?
            .with_root_certificates(roots);
        let config = match (&settings.cert_file, &settings.key_file) {
            (Some(chain), Some(path)) => {
                let key = PrivateKeyDer::from_pem_file(path)
                    // Not the parser's error, which can quote a line of the key.
                    .map_err(|_| {
                        unusable("tls.key_file", path, "no private key can be read from it")
                    })?;
                builder
                    .with_client_auth_cert(certificates("tls.cert_file", chain)?, key)
                    .map_err(|error| unusable("tls.key_file", path, error))?
            }
            _ => builder.with_no_client_auth(),
        };

        let server_name = settings.server_name.clone().map(ServerName::try_from).transpose();
        let invalid = |_| ConfigError::new("tls.server_name", "write a DNS name or an IP address");
        Ok(Self { connector: Arc::new(config).into(), server_name: server_name.map_err(invalid)? })
    }

    pub(super) async fn wrap(&self, host: &str, stream: TcpStream) -> io::Result<Box<dyn Stream>> {
        let name = match &self.server_name {
            Some(name) => name.clone(),
            None => host.to_owned().try_into().map_err(io::Error::other)?,
        };
        Ok(Box::new(self.connector.connect(name, stream).await?))
    }
}

impl Stream for TlsStream<TcpStream> {
    fn socket(&self) -> SockRef<'_> {
        self.get_ref().0.into()
    }
}

fn certificates(key: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
    let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
    all.map_err(|error| unusable(key, path, error))
}

fn unusable(key: &str, path: &Path, why: impl Display) -> ConfigError {
    ConfigError::new(key, format!("{} is not a usable PEM file: {why}", path.display()))
}
