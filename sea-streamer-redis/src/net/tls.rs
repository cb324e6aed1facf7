//! `rediss://`: whom to trust, who we are, and why a handshake failed.

use std::{io, path::Path, sync::Arc};

use sea_streamer_types::{Error, ErrorKind, Result};
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{
        self, CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore,
        SignatureScheme,
        client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        crypto::{self, WebPkiSupportedAlgorithms},
        pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    },
};

use super::socket::Transport;
use crate::options::TlsOptions;

/// Several times the size of a system's whole bundle of roots.
const LARGEST_PEM_FILE: u64 = 4 << 20;

pub(super) struct Tls {
    connector: TlsConnector,
    server_name: Option<String>,
}

fn wrong(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, message)
}

impl Tls {
    /// Reads files, so it blocks.
    pub(super) fn load(options: &TlsOptions) -> Result<Self> {
        // The program may have installed another, such as one with post-quantum key exchange.
        #[allow(deprecated, reason = "ring is by far the lightest to build")]
        let ring = || Arc::new(crypto::ring::default_provider());
        let provider = crypto::CryptoProvider::get_default().cloned().unwrap_or_else(ring);
        let algorithms = provider.signature_verification_algorithms;
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|cause| wrong("cannot set up TLS").with_source(cause.to_string()))?;
        let builder = if options.verify {
            builder.with_root_certificates(roots(options.ca.as_deref())?)
        } else {
            tracing::warn!("with tls_verify=false, anybody on the way can pose as the server");
            builder.dangerous().with_custom_certificate_verifier(Arc::new(Unverified(algorithms)))
        };
        let config = match (&options.certificate, &options.key) {
            (None, None) => builder.with_no_client_auth(),
            (None, Some(_)) => return Err(wrong("tls_key= needs tls_cert=")),
            (Some(certificate), key) => {
                let chain = certificates("tls_cert", certificate)?;
                let pem = read_pem("tls_key", key.as_ref().unwrap_or(certificate))?;
                // The parser's own error may quote a line of the key.
                let key = PrivateKeyDer::from_pem_slice(&pem).map_err(|_| {
                    wrong("tls_key= must name a PEM file with an unencrypted private key")
                })?;
                (builder.with_client_auth_cert(chain, key)).map_err(|cause| {
                    wrong("tls_key= does not go with tls_cert=").with_source(cause.to_string())
                })?
            }
        };
        Ok(Self { connector: Arc::new(config).into(), server_name: options.server_name.clone() })
    }

    pub(super) async fn wrap<T: Transport>(&self, host: &str, socket: T) -> Result<TlsStream<T>> {
        let name = self.server_name.as_deref().unwrap_or(host);
        let name = ServerName::try_from(name.to_owned())
            .map_err(|_| wrong(format!("{name:?} is not a name that a certificate can have")))?;
        self.connector.connect(name, socket).await.map_err(|cause| {
            let advice = "the TLS handshake failed; if the server has no TLS, use redis://";
            refusal(&cause)
                .unwrap_or(Error::new(ErrorKind::Unavailable, advice))
                .with_source(cause.to_string())
        })
    }
}

/// The error for a certificate that either side has refused, if that is what `cause` is.
pub(super) fn refusal(cause: &io::Error) -> Option<Error> {
    let advice = match cause.get_ref()?.downcast_ref()? {
        rustls::Error::InvalidCertificate(
            CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
        ) => {
            "the server's certificate is for another host name; use that, or give it as tls_server_name="
        }
        rustls::Error::InvalidCertificate(_) => {
            "the server's certificate is not trusted; name its authority's file with tls_ca="
        }
        rustls::Error::AlertReceived(_) => {
            "the server refused the TLS handshake; it may want a client certificate that it trusts, \
             in tls_cert= and tls_key="
        }
        _ => return None,
    };
    Some(Error::new(ErrorKind::Unauthorized, advice))
}

fn roots(file: Option<&Path>) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match file {
        Some(file) => certificates("tls_ca", file)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    if roots.is_empty() {
        return Err(wrong("found no root certificate to trust; name a PEM file with tls_ca="));
    }
    Ok(roots)
}

fn certificates(option: &str, file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all =
        CertificateDer::pem_slice_iter(&read_pem(option, file)?).collect::<Result<Vec<_>, _>>();
    (all.ok().filter(|all| !all.is_empty()))
        .ok_or_else(|| wrong(format!("{option}= must name a PEM file with a certificate")))
}

fn read_pem(option: &str, file: &Path) -> Result<Vec<u8>> {
    let mut pem = Vec::new();
    std::fs::File::open(file)
        .and_then(|file| {
            io::Read::read_to_end(&mut io::Read::take(file, LARGEST_PEM_FILE), &mut pem)
        })
        .map_err(|cause| {
            wrong(format!("cannot read the file that {option}= names"))
                .with_source(cause.to_string())
        })?;
    if pem.len() as u64 == LARGEST_PEM_FILE {
        return Err(wrong(format!("the file that {option}= names is over 4 MiB")));
    }
    Ok(pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem).to_vec())
}

/// Accepts any certificate whose key the server holds.
#[derive(Debug)]
struct Unverified(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for Unverified {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
