//! Requests for small JSON documents. They block, so that a codec needs no async runtime.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use sea_streamer_types::{Error, ErrorKind, Result};
use ureq::{
    Agent,
    http::Request,
    tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig},
};

use crate::{
    tls::{self, Tls, TlsOptions},
    wrong,
};

const LARGEST_REPLY: u64 = 16 << 20;

pub struct Client(Agent);

/// The value of an `Authorization` header.
pub fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

impl Client {
    /// `tls` is for a server that has it.
    pub fn new(tls: Option<&TlsOptions>, timeout: Duration) -> Result<Self> {
        // A redirect could take the credentials elsewhere.
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent("sea-streamer")
            .timeout_global(Some(timeout));
        let Some(options) = tls else { return Ok(Self(config.build().into())) };
        // The HTTP client would find a key that does not fit only at a request.
        Tls::load(options)?;
        let owned = |all: Vec<_>| -> Vec<_> {
            all.iter().map(|der| Certificate::from_der(AsRef::as_ref(der)).to_owned()).collect()
        };
        let identity = options.identity()?.map(|(chain, pem)| {
            let key = PrivateKey::from_pem(&pem).map_err(tls::no_key)?;
            Ok::<_, Error>(ClientCert::new_with_certs(&owned(chain), key))
        });
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(tls::provider())
            .root_certs(RootCerts::new_with_certs(&owned(options.roots()?)))
            .client_cert(identity.transpose()?)
            .disable_verification(!options.verify);
        Ok(Self(config.tls_config(tls.build()).build().into()))
    }

    /// A POST if there is a `body`, with its media type, and otherwise a GET. Returns the status and the reply.
    pub fn request(
        &self,
        url: &str,
        authorization: Option<&str>,
        body: Option<(&str, &str)>,
    ) -> Result<(u16, Vec<u8>)> {
        let mut request = Request::builder().uri(url).header("Accept", "application/json, */*");
        if let Some(authorization) = authorization {
            request = request.header("Authorization", authorization);
        }
        let unfit = |_| wrong("the URL or the credentials have a character that HTTP cannot carry");
        let reply = match body {
            Some((media_type, body)) => {
                let request = request.method("POST").header("Content-Type", media_type);
                self.0.run(request.body(body).map_err(unfit)?)
            }
            None => self.0.run(request.body(()).map_err(unfit)?),
        };
        let mut reply = reply.map_err(failure)?;
        let bytes = reply.body_mut().with_config().limit(LARGEST_REPLY).read_to_vec();
        Ok((reply.status().as_u16(), bytes.map_err(failure)?))
    }
}

fn failure(cause: ureq::Error) -> Error {
    let cause = match cause {
        ureq::Error::Rustls(cause) => std::io::Error::other(cause),
        cause => cause.into_io(),
    };
    let unanswered = || Error::new(ErrorKind::Unavailable, "there is no answer");
    tls::refusal(&cause).unwrap_or_else(unanswered).with_source(cause.to_string())
}
