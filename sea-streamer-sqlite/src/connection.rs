//! A connection that knows what our tables are called in its file.

use std::{borrow::Cow, ops::Deref};

use rusqlite::CachedStatement;

/// Our tables, view and index.
const NAMES: [&str; 15] = [
    "arrivals",
    "claims",
    "deletions",
    "deliveries",
    "keys",
    "leases",
    "log",
    "members",
    "messages",
    "positions",
    "shards",
    "streams",
    "task_rows",
    "tasks",
    "times",
];

pub(crate) struct Connection {
    connection: rusqlite::Connection,
    /// In another application's database, each of our names has `sea_streamer_` before it.
    pub(crate) is_guest: bool,
}

impl Connection {
    pub(crate) fn new(connection: rusqlite::Connection) -> Self {
        Self { connection, is_guest: false }
    }

    /// For a statement about our own tables. One about the user's goes to the connection underneath.
    pub(crate) fn prepare_cached(&self, sql: &str) -> rusqlite::Result<CachedStatement<'_>> {
        self.connection.prepare_cached(&self.with_our_names(sql))
    }

    pub(crate) fn with_our_names<'a>(&self, sql: &'a str) -> Cow<'a, str> {
        if !self.is_guest {
            return sql.into();
        }
        let ends_a_word = |c: char| !c.is_ascii_alphanumeric() && c != '_';
        let prefix = |piece: &str| {
            if NAMES.contains(&piece.trim_end_matches(ends_a_word)) { "sea_streamer_" } else { "" }
        };
        sql.split_inclusive(ends_a_word).flat_map(|piece| [prefix(piece), piece]).collect()
    }
}

impl Deref for Connection {
    type Target = rusqlite::Connection;

    fn deref(&self) -> &rusqlite::Connection {
        &self.connection
    }
}
