//! The user's tables, as the server describes them.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::Mutex;
use sea_streamer_sql::table::{Shape, no_primary_key, no_such_table};
use sea_streamer_types::{Error, ErrorKind, Record, Result, ShardId, StreamName};

use crate::{
    connection::{Call, Columns},
    database::Database,
    failure,
};

/// The OID of the table that `$1` names: by the search path, or else as `schema.table`. Case counts.
pub(crate) const RESOLVED: &str = "coalesce(to_regclass(quote_ident($1)), (
    SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = split_part($1, '.', 1)::name AND relname = substr($1, strpos($1, '.') + 1)::name AND strpos($1, '.') > 0)::regclass)::oid";

#[derive(PartialEq)]
pub(super) struct Table {
    /// Quoted, with its schema.
    pub(super) name: String,
    pub(super) shape: Shape,
    pub(super) columns: Vec<Column>,
}

#[derive(PartialEq)]
pub(super) struct Column {
    pub(super) kind: Kind,
    /// Without a length, since a cast would cut a value short where an assignment refuses it.
    pub(super) bare_type: String,
    pub(super) full_type: String,
    /// The server computes it, so a value for it is passed over.
    pub(super) is_generated: bool,
    pub(super) is_always_identity: bool,
    pub(super) is_nullable: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Scalar,
    Json,
    /// An array, a row or a domain, which the server takes apart.
    Structured,
}

pub(crate) struct Catalog {
    database: Arc<Database>,
    tables: Mutex<HashMap<StreamName, Arc<Table>>>,
    /// Until the server finds keys equal whose texts differ, as 1.0 and 1.00 do.
    trusts_text: AtomicBool,
}

impl Catalog {
    pub(crate) fn new(database: Arc<Database>) -> Self {
        Self { database, tables: Mutex::default(), trusts_text: true.into() }
    }

    /// Asks the server again. Returns whether the table has changed.
    pub(crate) async fn refresh(&self, name: &StreamName) -> Result<bool> {
        let signed = |error: Error| error.with_server(self.database.address().server());
        let table = Arc::new(self.describe(name).await.map_err(signed)?);
        Ok(self
            .tables
            .lock()
            .insert(name.clone(), table.clone())
            .is_some_and(|earlier| earlier != table))
    }

    async fn describe(&self, name: &StreamName) -> Result<Table> {
        let sql = format!(
            "SELECT format('%I.%I', nspname, relname), attname::text, format_type(atttypid, -1), format_type(atttypid, atttypmod),
                    coalesce(nullif(t.typbasetype, 0), t.oid) IN ('json'::regtype, 'jsonb'::regtype),
                    t.typtype IN ('c', 'd') OR t.typcategory = 'A', attgenerated <> '', attidentity = 'a', NOT attnotnull,
                    EXISTS (SELECT FROM pg_constraint WHERE conrelid = c.oid AND contype = 'p' AND attnum = ANY (conkey))
             FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
             JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped JOIN pg_type t ON t.oid = atttypid
             WHERE c.oid = {RESOLVED} ORDER BY attnum"
        );
        let rows = self.database.query(&sql, &[&name.as_str()]).await?;
        let (mut names, mut key, mut columns) = (Vec::new(), Vec::new(), Vec::new());
        for (place, row) in rows.iter().enumerate() {
            names.push(row.at(1)?);
            key.extend(row.at::<bool>(9)?.then_some(place));
            columns.push(Column {
                kind: match (row.at(4)?, row.at(5)?) {
                    (true, _) => Kind::Json,
                    (_, true) => Kind::Structured,
                    _ => Kind::Scalar,
                },
                bare_type: row.at(2)?,
                full_type: row.at(3)?,
                is_generated: row.at(6)?,
                is_always_identity: row.at(7)?,
                is_nullable: row.at(8)?,
            });
        }
        let quoted = rows.first().ok_or_else(|| no_such_table(name))?.at(0)?;
        if key.is_empty() {
            return Err(no_primary_key(name));
        }
        Ok(Table { name: quoted, shape: Shape::new(names, key), columns })
    }

    /// The statements that write these rows, in order.
    pub(crate) async fn calls<'a>(&self, rows: &[&'a (ShardId, Record)]) -> Result<Vec<Call<'a>>> {
        let mut calls = Vec::new();
        for run in rows.chunk_by(|a, b| a.0.stream() == b.0.stream()) {
            let name = run[0].0.stream();
            if !self.tables.lock().contains_key(name) {
                self.refresh(name).await?;
            }
            let table = self.tables.lock().get(name).cloned().ok_or_else(|| no_such_table(name))?;
            let of_table = table.calls(
                self.trusts_text.load(Ordering::Relaxed),
                run.iter().map(|(_, record)| record),
            );
            calls.extend(of_table.map_err(|it| {
                it.with_stream(name).with_server(self.database.address().server())
            })?);
        }
        Ok(calls)
    }

    /// Says of a statement's failure whether a row is to blame.
    pub(crate) fn blame(error: Error) -> Error {
        let is_of_a_row = matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::TooLarge);
        let is_of_a_row = is_of_a_row && failure::code(&error).is_some();
        if is_of_a_row { error.with_bad_record(true) } else { error }
    }

    /// A table may have been altered since it was described, and then what has failed is tried again.
    pub(crate) async fn with_current_tables<T, F>(&self, attempt: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        loop {
            let has_trusted = self.trusts_text.load(Ordering::Relaxed);
            let error = match attempt().await {
                Err(error)
                    if has_trusted && failure::code(&error) == Some(failure::SAME_ROW_TWICE) =>
                {
                    self.trusts_text.store(false, Ordering::Relaxed);
                    continue;
                }
                Err(error)
                    if !error.is_retryable() && error.kind() != ErrorKind::OutcomeUnknown =>
                {
                    error
                }
                done => return done,
            };
            let (names, mut has_changed) =
                (Vec::from_iter(self.tables.lock().keys().cloned()), false);
            for name in names {
                has_changed |= self.refresh(&name).await?;
            }
            if !has_changed {
                return Err(error);
            }
        }
    }
}
