//! Reaching the server, and sending it pipelines.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use redis::{
    AsyncConnectionConfig, ConnectionAddr, IntoConnectionInfo, Pipeline, ProtocolVersion,
    RedisConnectionInfo, RedisError, Value, aio::MultiplexedConnection, io::tcp::TcpSettings,
};
use sea_streamer_types::{Error, ErrorKind, Result, StreamUrl, backend::Address};

use crate::{
    RedisOptions, options,
    reply::{Reply, refusal},
};

/// Comfortably above the longest blocking read.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(15);
const OLDEST_MAJOR_VERSION: u32 = 7;

pub(crate) struct Server {
    pub(crate) address: Address,
    pub(crate) options: RedisOptions,
    client: redis::Client,
    /// Sent first on each connection. The client library would hide the server's reason for a refusal.
    greeting: Pipeline,
}

impl Server {
    pub(crate) fn new(url: StreamUrl, options: RedisOptions) -> Result<Self> {
        let wrong = |message: &str| Error::new(ErrorKind::Config, message);
        let ("redis", [host]) = (url.scheme(), url.hosts()) else {
            return Err(wrong("a Redis URL has one host, as in redis://localhost:6379/orders"));
        };
        let place = if host.port().is_some() { host.to_string() } else { format!("{host}:6379") };
        let target = ConnectionAddr::Tcp(host.name().to_owned(), host.port().unwrap_or(6379));
        let database = url.segments().into_iter().next();
        let database = database.filter(|s| !s.is_empty() && s.bytes().all(|b| b.is_ascii_digit()));
        let address =
            Address::new(url, usize::from(database.is_some()), options::NAMES, |_| false)?;
        let in_database =
            database.as_ref().filter(|number| *number != "0").map(|number| format!("/{number}"));
        let address =
            address.with_server(format!("redis://{place}{}", in_database.unwrap_or_default()));
        let url = address.url();
        let options = options.overridden_by(url)?;

        let mut greeting = redis::pipe();
        if url.user().or(url.password()).is_some() {
            greeting.cmd("AUTH").arg(url.user()).arg(url.password().unwrap_or_default());
        }
        if options.resp3 {
            greeting.cmd("HELLO").arg(3);
        }
        match database {
            Some(number) => greeting.cmd("SELECT").arg(number.parse::<u32>().unwrap_or(u32::MAX)),
            None => greeting.cmd("PING"),
        };
        let plain = RedisConnectionInfo::default()
            .set_protocol(ProtocolVersion::RESP2)
            .set_skip_set_lib_name();
        let info = target.into_connection_info().map(|info| {
            info.set_redis_settings(plain)
                .set_tcp_settings(TcpSettings::default().set_nodelay(true))
        });
        let client = (info.and_then(redis::Client::open))
            .map_err(|cause| wrong("the Redis address is not valid").with_source(cause))?;
        Ok(Self { address, options, client, greeting })
    }

    pub(crate) async fn connect(self: &Arc<Self>) -> Result<Connection> {
        let limit = self.options.connect_timeout;
        let connecting = async {
            let config = AsyncConnectionConfig::new()
                .set_connection_timeout(None)
                .set_response_timeout(Some(RESPONSE_TIMEOUT.max(limit)));
            let socket = (self.client.get_multiplexed_async_connection_with_config(&config).await)
                .map_err(|cause| self.unreachable("cannot connect", cause))?;
            let connection = Connection { server: self.clone(), socket, is_broken: Arc::default() };
            let greeted = connection.run(&self.greeting).await;
            for reply in greeted.map_err(|error| error.context("this may not be a Redis server"))? {
                reply.ok()?;
            }
            Ok(connection)
        };
        tokio::time::timeout(limit, connecting).await.unwrap_or_else(|_| {
            Err(self.address.error(ErrorKind::Unavailable, format!("no answer within {limit:?}")))
        })
    }

    fn unreachable(&self, what: &str, cause: RedisError) -> Error {
        self.address.error(ErrorKind::Unavailable, what).with_source(cause)
    }
}

/// One socket. It closes when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Connection {
    server: Arc<Server>,
    socket: MultiplexedConnection,
    is_broken: Arc<AtomicBool>,
}

impl Connection {
    pub(crate) fn is_usable(&self) -> bool {
        !self.is_broken.load(Ordering::Relaxed)
    }

    /// One reply for each command. The commands are queued at the first poll.
    ///
    /// # Errors
    /// The connection failed, so any of the commands may have run.
    pub(crate) async fn run(&self, pipeline: &Pipeline) -> Result<Vec<Reply>> {
        if pipeline.is_empty() {
            return Ok(Vec::new());
        }
        let values = self.socket.clone().send_packed_commands(pipeline, 0, pipeline.len()).await;
        let values = values.map_err(|cause| {
            self.is_broken.store(true, Ordering::Relaxed);
            self.server.unreachable("the connection was lost", cause)
        })?;
        let reply = |value| match value {
            Value::ServerError(words) => {
                let error = refusal(&words).with_server(self.server.address.server());
                // After a failover, a new connection may reach the new primary.
                self.is_broken.fetch_or(words.code() == "READONLY", Ordering::Relaxed);
                Reply::refused(error)
            }
            value => Reply::new(value),
        };
        Ok(values.into_iter().map(reply).collect())
    }
}

/// A shared connection that is made when needed and replaced when it breaks.
pub(crate) struct Link {
    server: Arc<Server>,
    current: tokio::sync::Mutex<Option<Connection>>,
}

impl Link {
    pub(crate) fn new(server: Arc<Server>) -> Self {
        Self { server, current: tokio::sync::Mutex::default() }
    }

    pub(crate) async fn connection(&self) -> Result<Connection> {
        let mut current = self.current.lock().await;
        match current.as_ref().filter(|connection| connection.is_usable()) {
            Some(connection) => Ok(connection.clone()),
            None => Ok(current.insert(self.server.connect().await?).clone()),
        }
    }

    /// For commands that may run twice: a connection that died while idle shows only when used.
    pub(crate) async fn run(&self, pipeline: &Pipeline) -> Result<Vec<Reply>> {
        match self.connection().await?.run(pipeline).await {
            Err(_) => self.connection().await?.run(pipeline).await,
            replies => replies,
        }
    }

    /// [`run`](Self::run) for a pipeline of one command.
    pub(crate) async fn one(&self, pipeline: &Pipeline) -> Result<Reply> {
        self.run(pipeline).await?.pop().unwrap_or_default().ok()
    }

    /// [`run`](Self::run) for commands that need only succeed.
    pub(crate) async fn all_ok(&self, pipeline: &Pipeline) -> Result<()> {
        self.run(pipeline).await?.into_iter().try_for_each(|reply| reply.ok().map(drop))
    }

    pub(crate) async fn check_version(&self) -> Result<()> {
        let replies = self.run(redis::pipe().cmd("INFO").arg("server")).await?;
        // A user who may not run INFO is given the benefit of the doubt.
        let info =
            replies.into_iter().next().and_then(|reply| reply.text().ok()).unwrap_or_default();
        let field = |name: &str| info.lines().find_map(|line| line.strip_prefix(name));
        let version = field("redis_version:").unwrap_or_default();
        let major = version.split('.').next().and_then(|major| major.parse::<u32>().ok());
        let problem = if major.is_some_and(|major| major < OLDEST_MAJOR_VERSION) {
            format!("Redis {version} is too old; {OLDEST_MAJOR_VERSION}.0 or later is needed")
        } else if let Some(mode @ ("cluster" | "sentinel")) =
            field("redis_mode:").or(field("server_mode:"))
        {
            format!("the server runs in {mode} mode; only a standalone server is supported")
        } else {
            return Ok(());
        };
        Err(self.server.address.error(ErrorKind::Unsupported, problem))
    }
}
