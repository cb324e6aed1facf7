//! Where a broker is, and how to reach it.

use std::fmt;

use sea_streamer_net::tls::Tls;
use sea_streamer_types::{
    Error, ErrorKind, Host, Result, StreamUrl,
    backend::{Address, off_runtime},
};
use tokio::{net::TcpStream, time::timeout};

use crate::{
    MqttOptions,
    client::{Connection, Identity},
    options::NAMES,
    socket::Io,
    wrong,
};

pub(crate) struct Broker {
    pub(crate) address: Address,
    pub(crate) options: MqttOptions,
    tls: Option<Tls>,
    default_port: u16,
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.url().fmt(f)
    }
}

impl Broker {
    pub(crate) async fn new(url: StreamUrl, options: MqttOptions) -> Result<Self> {
        let (has_tls, default_port) = match url.scheme() {
            "mqtt" => (false, 1883),
            "mqtts" => (true, 8883),
            _ => return Err(wrong("the scheme must be mqtt:// or mqtts://")),
        };
        if url.hosts().is_empty() {
            return Err(wrong("the URL names no host, as in mqtt://localhost/site/+/temp"));
        }
        let address = Address::new(url, 0, NAMES, |_| false)?;
        let options = options.overridden_by(address.url())?;
        let tls = match has_tls.then(|| options.tls.clone()) {
            Some(tls) => Some(off_runtime(move || Tls::load(&tls)).await?),
            None => None,
        };
        Ok(Self { address, options, tls, default_port })
    }

    /// Tries each host in turn, until one answers.
    pub(crate) async fn connect(&self, identity: &Identity) -> Result<Connection> {
        let silence = || {
            let message = "the broker did not answer within connect_timeout";
            Error::new(ErrorKind::Unavailable, message)
        };
        let mut result = Err(silence());
        for host in self.address.url().hosts() {
            let connecting = timeout(self.options.connect_timeout, self.connect_to(host, identity));
            result = connecting.await.unwrap_or_else(|_| Err(silence()));
            if !result.as_ref().is_err_and(Error::is_retryable) {
                break;
            }
        }
        result.map_err(|error| self.signed(error))
    }

    async fn connect_to(&self, host: &Host, identity: &Identity) -> Result<Connection> {
        let password = match &self.options.credentials.password {
            Some(secret) => Some(secret.reveal().await?),
            None => None,
        };
        let unreachable = |cause: std::io::Error| {
            Error::new(ErrorKind::Unavailable, "cannot connect").with_source(cause.to_string())
        };
        let port = host.port().unwrap_or(self.default_port);
        let socket = TcpStream::connect((host.name(), port)).await.map_err(unreachable)?;
        socket.set_nodelay(true).map_err(unreachable)?;
        let stream: Box<dyn Io> = match &self.tls {
            Some(tls) => Box::new(tls.wrap(host.name(), socket, "mqtt").await?),
            None => Box::new(socket),
        };
        Connection::open(stream, &self.options, identity, password).await.map_err(|error| {
            if error.is_retryable() && self.tls.is_none() {
                error.context("no answer in MQTT; if the port has TLS, use mqtts://")
            } else {
                error
            }
        })
    }

    pub(crate) fn signed(&self, error: Error) -> Error {
        error.with_server(self.address.server())
    }
}
