//! PostgreSQL on the real server. Each test has a database of its own.

mod capture;
mod outages;
mod security;
mod streams;
mod tables;

use sea_streamer::Message;
use sea_streamer_testkit::servers::Postgres;
use serde_json::{Value, json};

use crate::support::*;

struct Database(String);

impl Database {
    fn new(sql: &str) -> Self {
        Self::at(postgres_url(), sql)
    }

    fn at(url: String, sql: &str) -> Self {
        psql(&url, sql);
        Self(url)
    }

    #[track_caller]
    fn sql(&self, sql: &str) -> String {
        psql(&self.0, sql)
    }

    #[track_caller]
    fn count(&self, from: &str) -> u64 {
        self.sql(&format!("SELECT count(*) FROM {from}")).parse().unwrap()
    }

    fn stream(&self, rest: &str) -> String {
        format!("{}/{rest}", self.0)
    }

    fn capture(&self, rest: &str) -> String {
        self.stream(rest).replacen(':', "+cdc:", 1)
    }

    fn table(&self, rest: &str) -> String {
        self.stream(rest).replacen(':', "+table:", 1)
    }

    /// A connection that can keep a transaction open.
    async fn client(&self) -> tokio_postgres::Client {
        let (client, connection) =
            tokio_postgres::connect(&self.0, tokio_postgres::NoTls).await.unwrap();
        tokio::spawn(connection);
        client
    }

    /// Every column of every row, as text.
    fn rows(&self, table: &str) -> String {
        self.sql(&format!("SELECT t::text FROM {table} t ORDER BY 1"))
    }
}

/// A slot that is left keeps the shared server's WAL for ever.
impl Drop for Database {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let ours = "FROM pg_replication_slots WHERE database = current_database()";
            self.sql(&format!("SELECT pg_terminate_backend(active_pid, 5000) {ours}"));
            self.sql(&format!("SELECT pg_drop_replication_slot(slot_name) {ours}"));
        }
    }
}

fn consume(url: &str) -> Finished {
    sea(&["consume", url, "--end", "--format", "json"]).output_for("")
}

fn relay(from: &str, to: &str, options: &[&str]) -> Finished {
    sea(&["relay", from, to, "--end"]).args(options).output_for("")
}

fn header<'a>(message: &'a Message, name: &str) -> &'a str {
    let header = message.headers().iter().find(|header| header.name() == name);
    str::from_utf8(header.unwrap().value().unwrap()).unwrap()
}

async fn read_to_end(url: &str) -> sea_streamer::Result<Vec<Message>> {
    let mut consumer = sea_streamer::consumer(&format!("{url}&until=end")).await?;
    let mut messages = Vec::new();
    while let Some(message) = soon(consumer.next()).await? {
        consumer.ack(&message);
        messages.push(message);
    }
    consumer.close().await.map(|()| messages)
}

/// What a capture has not yet given its group, each as its operation, key and payload.
#[track_caller]
fn changes(url: &str) -> Vec<String> {
    let messages = tokio::runtime::Runtime::new().unwrap().block_on(read_to_end(url)).unwrap();
    let shown = |message: &Message| {
        let parts = [message.key(), message.payload()].map(|it| it.unwrap_or(b"-"));
        let [key, payload] = parts.map(String::from_utf8_lossy);
        format!("{} {key} {payload}", header(message, "cdc-operation"))
    };
    messages.iter().map(shown).collect()
}
