//! The PostgreSQL backends: `postgres://` keeps streams, `postgres+cdc://` reads a table's rows and then
//! their changes, and `postgres+table://` writes rows into a table.

mod capture;
mod connection;
mod database;
mod failure;
mod groups;
mod options;
mod session;
mod streams;
mod table;

use std::sync::Arc;

use database::Database;
pub use options::{OnTruncate, PostgresOptions};
use options::{Role, Target};
use sea_streamer_types::{
    Consumer, ConsumerOptions, Error, ErrorKind, Producer, ProducerOptions, Result, StreamUrl,
    Streamer,
    backend::{Backend, async_trait},
    traits,
};

/// A [`Streamer`] on a PostgreSQL database. The URL's scheme says whether its names are streams or tables.
#[derive(Clone, Debug)]
pub struct PostgresStreamer(Arc<dyn Backend>);

impl PostgresStreamer {
    /// Connects to a URL like `postgres://user@localhost/shop/orders`. Unless it is a table sink, this
    /// creates the schema `sea_streamer` if the database lacks it.
    ///
    /// # Errors
    /// A bad URL; a server that cannot be reached, refuses the credentials or is older than version 15; a
    /// schema that cannot be created, or has a newer version.
    ///
    /// # Cancel safety
    /// Safe: nothing is left open.
    pub async fn connect(url: &str) -> Result<Self> {
        Self::connect_with(url.parse()?, PostgresOptions::new()).await
    }

    /// [`connect`](Self::connect) with options, which the URL's own override.
    ///
    /// # Errors
    /// As for `connect`.
    ///
    /// # Cancel safety
    /// Safe: nothing is left open.
    pub async fn connect_with(url: StreamUrl, options: PostgresOptions) -> Result<Self> {
        let target = Target::of(url, options)?;
        let role = target.role;
        let database = Database::open(target).await?;
        if role != Role::Table {
            database.install().await?;
        }
        Ok(Self(match role {
            Role::Streams => Arc::new(streams::Streams(database)),
            Role::Capture => Arc::new(capture::Captures::new(database)),
            Role::Table => Arc::new(table::TableSink(database)),
        }))
    }
}

impl Streamer for PostgresStreamer {
    fn backend(&self) -> Arc<dyn Backend> {
        self.0.clone()
    }
}

#[async_trait]
impl traits::Streamer for PostgresStreamer {
    type Producer = Producer;
    type Consumer = Consumer;

    async fn open_producer(&self, stream: &str, options: ProducerOptions) -> Result<Producer> {
        self.producer(stream, options).await
    }

    async fn open_consumer(&self, streams: &[&str], options: ConsumerOptions) -> Result<Consumer> {
        self.consumer(streams, options).await
    }
}

fn wrong(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, message)
}
