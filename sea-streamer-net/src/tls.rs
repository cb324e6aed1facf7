//! Whom to trust, who we are, and why a handshake failed.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use sea_streamer_types::{Error, ErrorKind, Result, StreamUrl};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{
        self, CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore,
        SignatureScheme,
        client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
        pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    },
};

use crate::{read_file, wrong};

#[derive(Clone, Debug, PartialEq)]
pub struct TlsOptions {
    pub ca: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub server_name: Option<String>,
    pub verify: bool,
}

impl Default for TlsOptions {
    fn default() -> Self {
        Self { ca: None, certificate: None, key: None, server_name: None, verify: true }
    }
}

impl TlsOptions {
    pub fn overridden_by(self, url: &StreamUrl) -> Result<Self> {
        let path = |name| Ok::<_, Error>(url.option::<String>(name)?.map(PathBuf::from));
        Ok(Self {
            ca: path("tls_ca")?.or(self.ca),
            certificate: path("tls_cert")?.or(self.certificate),
            key: path("tls_key")?.or(self.key),
            server_name: url.option("tls_server_name")?.or(self.server_name),
            verify: url.option("tls_verify")?.unwrap_or(self.verify),
        })
    }

    /// Our own chain of certificates, and the PEM text of its key.
    pub(crate) fn identity(&self) -> Result<Option<(Vec<CertificateDer<'static>>, Vec<u8>)>> {
        match (&self.certificate, &self.key) {
            (None, None) => Ok(None),
            (None, Some(_)) => Err(wrong("tls_key= needs tls_cert=")),
            (Some(certificate), key) => Ok(Some((
                certificates("tls_cert", certificate)?,
                read_file("tls_key", key.as_ref().unwrap_or(certificate))?,
            ))),
        }
    }

    pub(crate) fn roots(&self) -> Result<Vec<CertificateDer<'static>>> {
        match &self.ca {
            Some(file) => certificates("tls_ca", file),
            None => Ok(rustls_native_certs::load_native_certs().certs),
        }
    }
}

/// The parser's own error may quote a line of the key.
pub(crate) fn no_key<E>(_: E) -> Error {
    wrong("tls_key= must name a PEM file with an unencrypted private key")
}

/// The program may have installed one, such as one with post-quantum key exchange.
pub fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring is by far the lightest to build")]
    let ring = || Arc::new(crypto::ring::default_provider());
    CryptoProvider::get_default().cloned().unwrap_or_else(ring)
}

/// How much of the server's certificate is checked.
#[derive(Clone, Copy, PartialEq)]
pub enum Verify {
    Nothing,
    /// That a trusted authority has signed it.
    Chain,
    /// Also that it is for the host.
    Name,
}

/// Reads files, so it blocks.
pub fn client_config(options: &TlsOptions, verify: Verify) -> Result<ClientConfig> {
    let provider = provider();
    let algorithms = provider.signature_verification_algorithms;
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|cause| wrong("cannot set up TLS").with_source(cause.to_string()))?;
    let roots = (verify != Verify::Nothing).then(|| root_store(options)).transpose()?;
    let builder = match roots {
        Some(roots) if verify == Verify::Name => builder.with_root_certificates(roots),
        roots => builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyName(algorithms, roots))),
    };
    let Some((chain, pem)) = options.identity()? else { return Ok(builder.with_no_client_auth()) };
    let key = PrivateKeyDer::from_pem_slice(&pem).map_err(no_key)?;
    (builder.with_client_auth_cert(chain, key)).map_err(|cause| {
        wrong("tls_key= does not go with tls_cert=").with_source(cause.to_string())
    })
}

pub struct Tls {
    connector: TlsConnector,
    server_name: Option<String>,
}

impl Tls {
    /// Reads files, so it blocks.
    pub fn load(options: &TlsOptions) -> Result<Self> {
        if !options.verify {
            tracing::warn!("with tls_verify=false, anybody on the way can pose as the server");
        }
        let config =
            client_config(options, if options.verify { Verify::Name } else { Verify::Nothing })?;
        Ok(Self { connector: Arc::new(config).into(), server_name: options.server_name.clone() })
    }

    /// `plain` is the scheme for a server without TLS.
    pub async fn wrap<T: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &str,
        socket: T,
        plain: &str,
    ) -> Result<TlsStream<T>> {
        let name = self.server_name.as_deref().unwrap_or(host);
        let name = ServerName::try_from(name.to_owned())
            .map_err(|_| wrong(format!("{name:?} is not a name that a certificate can have")))?;
        self.connector.connect(name, socket).await.map_err(|cause| {
            let advice =
                format!("the TLS handshake failed; if the server has no TLS, use {plain}://");
            refusal(&cause)
                .unwrap_or(Error::new(ErrorKind::Unavailable, advice))
                .with_source(cause.to_string())
        })
    }
}

/// The error for a certificate that either side has refused, if that is what `cause` is.
pub fn refusal(cause: &io::Error) -> Option<Error> {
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

fn root_store(options: &TlsOptions) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(options.roots()?);
    if roots.is_empty() {
        return Err(wrong("found no root certificate to trust; name a PEM file with tls_ca="));
    }
    Ok(roots)
}

fn certificates(option: &str, file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all =
        CertificateDer::pem_slice_iter(&read_file(option, file)?).collect::<Result<Vec<_>, _>>();
    (all.ok().filter(|all| !all.is_empty()))
        .ok_or_else(|| wrong(format!("{option}= must name a PEM file with a certificate")))
}

/// Accepts a certificate for any name whose key the server holds, if it leads to the roots or there are none.
#[derive(Debug)]
struct AnyName(WebPkiSupportedAlgorithms, Option<RootCertStore>);

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.1 {
            let certificate = rustls::server::ParsedCertificate::try_from(certificate)?;
            rustls::client::verify_server_cert_signed_by_trust_anchor(
                &certificate,
                roots,
                chain,
                now,
                self.0.all,
            )?;
        }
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
