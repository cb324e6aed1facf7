//! Opens connections and logs in, and keeps one for each node.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use parking_lot::Mutex;
use redis::{ProtocolVersion, RedisConnectionInfo, RedisError};
use sea_streamer_net::tls::{self, Tls};
use sea_streamer_types::{Error, ErrorKind, Result, Secret, backend::off_runtime};
use tokio::net::TcpStream;

use super::{
    BLOCK_MILLIS, Node, client,
    connection::{Connection, Parser},
    routes::{Routing, unavailable},
    socket::{Socket, Transport},
};
use crate::{
    RedisOptions,
    options::Credentials,
    wire::{Pipeline, Refusal, Reply},
};

pub(super) struct Dialer {
    pub(super) tls: Option<Arc<Tls>>,
    pub(super) credentials: Credentials,
    pub(super) database: Option<u32>,
    /// A node that Sentinel has named may have been demoted since.
    pub(super) needs_primary: bool,
    pub(super) options: RedisOptions,
    pub(super) routing: Routing,
}

impl Dialer {
    async fn connect(&self, node: &Node, parser: Parser) -> Result<Connection> {
        let (limit, mut is_shaking_hands) = (self.options.connect_timeout, false);
        let connecting = async {
            let login = self.login().await?;
            let socket = open(node).await.map_err(|cause| {
                unavailable(format!("cannot connect to {node}")).with_source(cause.to_string())
            })?;
            let retired = self.routing.retirement_of(node);
            let socket = match &self.tls {
                None => Socket::new(socket),
                Some(tls) => {
                    is_shaking_hands = true;
                    let socket = tls.wrap(&node.host, socket, "redis").await?;
                    is_shaking_hands = false;
                    Socket::new(Box::new(socket))
                }
            };
            self.greet(node, &socket, login).await?;
            let patience =
                self.options.response_timeout.saturating_add(Duration::from_millis(BLOCK_MILLIS));
            Ok(Connection::new(socket, parser, patience, retired))
        };
        let connected = tokio::time::timeout(limit, connecting).await;
        connected.unwrap_or_else(|_| {
            let hint = if is_shaking_hands { "; if it has no TLS, use redis://" } else { "" };
            Err(unavailable(format!("{node} gave no answer within {limit:?}{hint}")))
        })
    }

    /// The password is read for each connection, so that it can be rotated.
    async fn login(&self) -> Result<RedisConnectionInfo> {
        let mut login = RedisConnectionInfo::default();
        let Credentials { user, password } = &self.credentials;
        if user.is_some() || password.is_some() {
            login =
                login.set_password(password.clone().unwrap_or(Secret::text("")).reveal().await?);
        }
        if self.options.resp3 {
            login = login.set_protocol(ProtocolVersion::RESP3);
        }
        Ok(user.iter().fold(login, RedisConnectionInfo::set_username))
    }

    async fn greet(&self, node: &Node, socket: &Socket, login: RedisConnectionInfo) -> Result<()> {
        let mut greeting = redis::pipe();
        // redis-rs would select too, but would not tell the code of a refusal.
        match self.database {
            Some(number) => greeting.cmd("SELECT").arg(number),
            None => greeting.cmd("PING"),
        };
        if self.needs_primary {
            greeting.cmd("HELLO");
        }
        let replies = client::greet(socket, login, &greeting).await;
        let replies = replies.map_err(|error| self.not_greeted(node, socket, &error))?;
        let last = replies.into_iter().try_fold(Reply::default(), |_, it| Reply::from(it).ok())?;
        if self.needs_primary && last.fields()?.take("role").text()? != "master" {
            return Err(unavailable(format!("{node} is no longer the primary")));
        }
        Ok(())
    }

    fn not_greeted(&self, node: &Node, socket: &Socket, error: &RedisError) -> Error {
        if let Some(code) = error.code() {
            return Refusal::new(code, error.detail().unwrap_or_default()).into_error();
        }
        if error.kind() == redis::ErrorKind::RESP3NotSupported {
            return Error::new(ErrorKind::Unsupported, format!("{node} cannot do resp3=true"));
        }
        let cause = socket.failure();
        let guess = match self.tls {
            Some(_) => "it may want a client certificate, in tls_cert= and tls_key=",
            None => "it may expect TLS, which is rediss://, or may not be a Redis server",
        };
        let error = tls::refusal(&cause);
        error
            .unwrap_or(unavailable(format!("{node} did not greet us; {guess}")))
            .with_source(cause.to_string())
    }
}

async fn open(node: &Node) -> io::Result<Box<dyn Transport>> {
    match node.port {
        Some(port) => {
            let socket = TcpStream::connect((&*node.host, port)).await?;
            socket.set_nodelay(true)?;
            Ok(Box::new(socket))
        }
        #[cfg(unix)]
        None => Ok(Box::new(tokio::net::UnixStream::connect(&*node.host).await?)),
        #[cfg(not(unix))]
        None => Err(io::Error::new(io::ErrorKind::Unsupported, "this system has no Unix sockets")),
    }
}

pub(super) async fn load_tls(options: &RedisOptions) -> Result<Arc<Tls>> {
    let options = options.tls.clone();
    off_runtime(move || Tls::load(&options).map(Arc::new)).await
}

type Place = Arc<tokio::sync::Mutex<Option<Connection>>>;

/// A connection for each node and parser, made when it is needed and replaced when it breaks.
pub(super) struct Pool {
    dialer: Arc<Dialer>,
    nodes: Mutex<HashMap<(Node, Parser), Place>>,
}

impl Pool {
    pub(super) fn new(dialer: Arc<Dialer>) -> Self {
        Self { dialer, nodes: Mutex::default() }
    }

    pub(super) async fn connection(&self, node: &Node, parser: Parser) -> Result<Connection> {
        let place = self.nodes.lock().entry((node.clone(), parser)).or_default().clone();
        let mut place = place.lock().await;
        if let Some(connection) = place.as_ref().filter(|connection| connection.is_usable()) {
            return Ok(connection.clone());
        }
        // Nodes come and go, and those that have gone are not kept for ever.
        self.nodes.lock().retain(|_, other| {
            other.try_lock().map_or(true, |other| other.as_ref().is_some_and(Connection::is_usable))
                || Arc::strong_count(other) > 1
        });
        Ok(place.insert(Box::pin(self.dialer.connect(node, parser)).await?).clone())
    }

    pub(super) fn forget(&self, node: &Node) {
        self.nodes.lock().retain(|(other, _), _| other != node);
    }

    /// One reply for each command, from this very node.
    pub(super) async fn ask(&self, node: &Node, pipeline: &Pipeline) -> Result<Vec<Reply>> {
        let connection = self.connection(node, Parser::for_budget(pipeline.budget)).await?;
        connection.send(pipeline.into()).await.await.map_err(|cause| lost(node, cause))
    }
}

pub(super) fn lost(node: &Node, cause: io::Error) -> Error {
    unavailable(format!("the connection to {node} was lost")).with_source(cause.to_string())
}
