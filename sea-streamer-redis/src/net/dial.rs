//! Opens connections and logs in, and keeps one for each node.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use parking_lot::Mutex;
use sea_streamer_types::{Error, ErrorKind, Result, Secret, backend::off_runtime};
use tokio::net::TcpStream;

use super::{
    BLOCK_MILLIS, Node,
    connection::Connection,
    tls::{self, Tls},
    topology::Routing,
};
use crate::{
    RedisOptions,
    options::Credentials,
    wire::{Pipeline, Reply, Sieve},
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
    async fn connect(&self, node: &Node) -> Result<Connection> {
        let (limit, mut is_shaking_hands) = (self.options.connect_timeout, false);
        let connecting = async {
            let greeting = self.greeting().await?;
            let socket = (TcpStream::connect((&*node.host, node.port)).await)
                .and_then(|socket| socket.set_nodelay(true).map(|()| socket))
                .map_err(|cause| {
                    unavailable(format!("cannot connect to {node}")).with_source(cause.to_string())
                })?;
            let patience =
                self.options.response_timeout.saturating_add(Duration::from_millis(BLOCK_MILLIS));
            let retired = self.routing.retirement_of(node);
            let connection = match &self.tls {
                None => Connection::new(socket, patience, retired),
                Some(tls) => {
                    is_shaking_hands = true;
                    let socket = tls.wrap(&node.host, socket).await?;
                    is_shaking_hands = false;
                    Connection::new(socket, patience, retired)
                }
            };
            let replies =
                ask(&connection, &greeting).await.map_err(|cause| self.hung_up(node, cause))?;
            let last = replies.into_iter().try_fold(Reply::default(), |_, reply| reply.ok())?;
            if self.needs_primary && last.fields()?.take("role").text()? != "master" {
                return Err(unavailable(format!("{node} is no longer the primary")));
            }
            Ok(connection)
        };
        let connected = tokio::time::timeout(limit, connecting).await;
        connected.unwrap_or_else(|_| {
            let hint = if is_shaking_hands { "; if it has no TLS, use redis://" } else { "" };
            Err(unavailable(format!("{node} gave no answer within {limit:?}{hint}")))
        })
    }

    /// The password is read for each connection, so that it can be rotated.
    async fn greeting(&self) -> Result<Pipeline> {
        let mut greeting = Pipeline::new();
        let Credentials { user, password } = &self.credentials;
        if user.is_some() || password.is_some() {
            let password = password.clone().unwrap_or(Secret::text(""));
            greeting.cmd(("AUTH", user, password.reveal().await?));
        }
        match self.database {
            Some(number) => greeting.cmd(("SELECT", number)),
            None => greeting.cmd("PING"),
        };
        if self.options.resp3 || self.needs_primary {
            greeting.cmd(("HELLO", if self.options.resp3 { 3 } else { 2 }));
        }
        Ok(greeting)
    }

    fn hung_up(&self, node: &Node, cause: io::Error) -> Error {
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

pub(super) async fn load_tls(options: &RedisOptions) -> Result<Arc<Tls>> {
    let options = options.tls.clone();
    off_runtime(move || Tls::load(&options).map(Arc::new)).await
}

pub(super) fn unavailable(message: String) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

async fn ask(connection: &Connection, pipeline: &Pipeline) -> io::Result<Vec<Reply>> {
    let count = pipeline.replies();
    let replies =
        connection.send(pipeline.bytes.clone().into(), Sieve::new(count, None)).await.await?;
    Ok(Reply::each_of(replies, count).collect())
}

/// A connection for each node, made when it is needed and replaced when it breaks.
pub(super) struct Pool {
    dialer: Arc<Dialer>,
    nodes: Mutex<HashMap<Node, Arc<tokio::sync::Mutex<Option<Connection>>>>>,
}

impl Pool {
    pub(super) fn new(dialer: Arc<Dialer>) -> Self {
        Self { dialer, nodes: Mutex::default() }
    }

    pub(super) async fn connection(&self, node: &Node) -> Result<Connection> {
        let place = self.nodes.lock().entry(node.clone()).or_default().clone();
        let mut place = place.lock().await;
        if let Some(connection) = place.as_ref().filter(|connection| connection.is_usable()) {
            return Ok(connection.clone());
        }
        // Nodes come and go, and those that have gone are not kept for ever.
        self.nodes.lock().retain(|_, other| {
            other.try_lock().map_or(true, |other| other.as_ref().is_some_and(Connection::is_usable))
                || Arc::strong_count(other) > 1
        });
        Ok(place.insert(Box::pin(self.dialer.connect(node)).await?).clone())
    }

    pub(super) fn forget(&self, node: &Node) {
        self.nodes.lock().remove(node);
    }

    /// One reply for each command, from this very node.
    pub(super) async fn ask(&self, node: &Node, pipeline: &Pipeline) -> Result<Vec<Reply>> {
        let connection = self.connection(node).await?;
        ask(&connection, pipeline).await.map_err(|cause| lost(node, cause))
    }
}

pub(super) fn lost(node: &Node, cause: io::Error) -> Error {
    unavailable(format!("the connection to {node} was lost")).with_source(cause.to_string())
}
