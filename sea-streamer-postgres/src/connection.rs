//! One connection, with its prepared statements and a deadline on each call.

use std::{
    collections::HashMap,
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::{
    FutureExt, StreamExt, TryFutureExt, TryStreamExt,
    future::{self, BoxFuture},
    stream::{BoxStream, FuturesOrdered},
};
use parking_lot::Mutex;
use sea_streamer_types::{Error, ErrorKind, Result};
use tokio::time::timeout;
use tokio_postgres::{
    AsyncMessage, Client, Config, Row, Statement,
    config::{SslMode, TargetSessionAttrs},
    types::{FromSql, ToSql},
};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

use crate::{failure, options::Target};

/// A table sink has a statement for each set of columns that it meets.
const KEPT_STATEMENTS: usize = 256;

pub(crate) type Values<'a> = [&'a (dyn ToSql + Sync)];

/// A statement with values of its own.
pub(crate) struct Call<'a> {
    pub(crate) sql: Arc<str>,
    pub(crate) values: Vec<Box<dyn ToSql + Send + Sync + 'a>>,
}

impl Call<'_> {
    pub(crate) fn values(&self) -> Vec<&(dyn ToSql + Sync)> {
        self.values.iter().map(|value| &**value as _).collect()
    }
}

pub(crate) type OnNotice = Box<dyn Fn(&str) + Send>;

pub(crate) struct Connection {
    client: Client,
    /// The place of its host among the URL's.
    pub(crate) host: usize,
    server: String,
    /// `None` for work that takes as long as a table is large.
    pub(crate) patience: Option<Duration>,
    statements: Mutex<HashMap<String, Statement>>,
    is_in_transaction: AtomicBool,
    is_given_up: AtomicBool,
    driver: AbortOnDropHandle<()>,
}

impl Connection {
    /// Tries each host in turn. `on_notice` is given the payload of each notification.
    pub(crate) async fn open(
        target: &Target,
        tls: &MakeRustlsConnect,
        on_notice: OnNotice,
    ) -> Result<Self> {
        let server = target.address.server();
        let password = match &target.options.password {
            Some(secret) => Some(secret.reveal().await?),
            None => None,
        };
        let mut failed = failure::broken("no host");
        for (host, (name, port)) in target.hosts.iter().enumerate() {
            let mut config = Config::new();
            config.host(name).port(*port).user(&target.user).dbname(&target.database);
            config
                .application_name(&target.application_name)
                .channel_binding(target.channel_binding);
            config.ssl_mode(if name.starts_with('/') { SslMode::Disable } else { target.ssl_mode });
            config.keepalives_idle(Duration::from_secs(30));
            if target.hosts.len() > 1 {
                config.target_session_attrs(TargetSessionAttrs::ReadWrite);
            }
            password.iter().for_each(|password| _ = config.password(password));
            target.settings.iter().for_each(|settings| _ = config.options(settings));
            let connected =
                timeout(target.options.connect_timeout, config.connect(tls.clone())).await;
            let (client, mut connection) = match connected {
                Ok(Ok(connected)) => connected,
                Ok(Err(error)) => {
                    failed = failure::of_connecting(error);
                    if failed.is_retryable() { continue } else { break }
                }
                Err(_) => {
                    failed = failure::broken("the server did not answer within connect_timeout");
                    continue;
                }
            };
            let driver = tokio::spawn(async move {
                while let Some(Ok(message)) = poll_fn(|cx| connection.poll_message(cx)).await {
                    if let AsyncMessage::Notification(notification) = message {
                        on_notice(notification.payload());
                    }
                }
            });
            return Ok(Self {
                client,
                host,
                server: server.to_owned(),
                patience: Some(target.options.response_timeout),
                statements: Mutex::default(),
                is_in_transaction: false.into(),
                is_given_up: false.into(),
                driver: AbortOnDropHandle::new(driver),
            });
        }
        Err(failed.with_server(server))
    }

    /// Whether another caller may have it.
    pub(crate) fn is_usable(&self) -> bool {
        !self.client.is_closed()
            && !self.is_in_transaction.load(Ordering::Relaxed)
            && !self.is_given_up.load(Ordering::Relaxed)
    }

    async fn answer<T>(
        &self,
        call: impl Future<Output = Result<T, tokio_postgres::Error>>,
    ) -> Result<T> {
        let answer = match timeout(self.patience.unwrap_or(Duration::MAX), call).await {
            Ok(answer) => answer.map_err(failure::of),
            Err(_) => Err(failure::broken("the server did not answer within response_timeout")),
        };
        answer.map_err(|error| {
            // A primary that has become a standby is left too, so that the other hosts are tried.
            if failure::code(&error).is_none_or(|code| code == failure::READ_ONLY) {
                self.is_given_up.store(true, Ordering::Relaxed);
                self.driver.abort();
            }
            error.with_server(&self.server)
        })
    }

    pub(crate) async fn prepare(&self, sql: &str) -> Result<Statement> {
        if let Some(statement) = self.statements.lock().get(sql) {
            return Ok(statement.clone());
        }
        let statement = self.answer(self.client.prepare(sql)).await?;
        let mut statements = self.statements.lock();
        if statements.len() >= KEPT_STATEMENTS {
            statements.clear();
        }
        statements.insert(sql.to_owned(), statement.clone());
        Ok(statement)
    }

    /// Once `sql` has been prepared, the first poll sends it, so calls reach the server in that order.
    pub(crate) async fn query(&self, sql: &str, values: &Values<'_>) -> Result<Vec<Row>> {
        let statement = self.prepare(sql).await?;
        self.answer(self.client.query(&statement, values)).await
    }

    /// The first column of the first row, if there is one and it is not null.
    pub(crate) async fn value<T>(&self, sql: &str, values: &Values<'_>) -> Result<Option<T>>
    where
        T: for<'a> FromSql<'a>,
    {
        self.query(sql, values).await?.first().map_or(Ok(None), |row| row.at(0))
    }

    /// Statements without values.
    pub(crate) async fn run(&self, sql: &str) -> Result<()> {
        self.answer(self.client.batch_execute(sql)).await
    }

    /// Runs the calls in one transaction, and returns each one's rows. Only an error of the kind
    /// `OutcomeUnknown` leaves open whether it has been committed.
    ///
    /// The commit is sent when all else has succeeded. So a transaction that reaches the server late, over a
    /// connection that was given up, holds its locks before any retry can, or is never committed.
    pub(crate) async fn transact(
        &self,
        calls: BoxStream<'_, Result<Call<'_>>>,
    ) -> Result<Vec<Vec<Row>>> {
        self.is_in_transaction.store(true, Ordering::Relaxed);
        let done = match self.begin_with(calls).await {
            Ok(rows) => self.run("COMMIT").await.map(|()| rows).map_err(failure::in_doubt),
            Err(error) => {
                self.run("ROLLBACK").await.map_err(|_| error.clone())?;
                Err(error)
            }
        };
        self.is_in_transaction.store(false, Ordering::Relaxed);
        done
    }

    /// Sends calls ahead of their answers, so the server works on one while the next is made.
    async fn begin_with(
        &self,
        mut calls: BoxStream<'_, Result<Call<'_>>>,
    ) -> Result<Vec<Vec<Row>>> {
        let mut answers = FuturesOrdered::new();
        answers.push_back(sent(self.run("BEGIN").map_ok(|()| Vec::new()).boxed()));
        while let Some(call) = calls.next().await {
            let call = call?;
            match self.prepare(&call.sql).await {
                Ok(statement) => {
                    let answer = async move {
                        self.answer(self.client.query(&statement, &call.values())).await
                    };
                    answers.push_back(sent(answer.boxed()));
                }
                // If an earlier call has failed the transaction, that is the cause.
                Err(error) => return answers.try_collect::<Vec<_>>().await.and(Err(error)),
            }
        }
        Ok(answers.try_collect::<Vec<_>>().await?.split_off(1))
    }
}

/// Polls a call once, which puts its statement behind the earlier ones.
pub(crate) fn sent<'a, T: Send + 'a>(mut call: BoxFuture<'a, T>) -> BoxFuture<'a, T> {
    match tokio::task::coop::unconstrained(&mut call).now_or_never() {
        Some(answer) => future::ready(answer).boxed(),
        None => call,
    }
}

pub(crate) trait Columns {
    fn at<'a, T: FromSql<'a>>(&'a self, column: usize) -> Result<T>;
}

impl Columns for Row {
    #[inline]
    fn at<'a, T: FromSql<'a>>(&'a self, column: usize) -> Result<T> {
        self.try_get(column).map_err(|cause| {
            Error::new(ErrorKind::InvalidData, "the server's answer has an unexpected form")
                .with_source(cause.to_string())
        })
    }
}
