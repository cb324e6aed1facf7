//! `sqlite+table://`: upserts into the user's tables.

use std::{fmt, sync::Arc};

use rusqlite::{ErrorCode, types::Value};
use sea_streamer_sql::table::{
    Change, Shape, Targets, bad_row, cannot_read, no_primary_key, no_such_table, quoted, text_of,
};
use sea_streamer_types::{
    Capabilities, Capability, Record, Result, ShardId, StreamName,
    backend::{
        Address, Backend, Batch, Pending, Queue, SessionStore, Subscription, Writer,
        WriterSettings, Written, async_trait,
    },
};

use crate::{
    Sqlite,
    connection::Connection,
    failure::{Failure, Outcome},
    task::SqliteSession,
    worker::Access,
};

/// What SQLite makes of a value in a column, by the column's declared type.
#[derive(Clone, Copy, PartialEq)]
enum Affinity {
    Text,
    /// Declared as a blob, and not just left without a type.
    Blob,
    Real,
    Numeric,
    Untyped,
    Generated,
}

impl Affinity {
    fn of(declared: &str) -> Self {
        let has =
            |words: &[&str]| words.iter().any(|word| declared.to_ascii_uppercase().contains(word));
        match () {
            () if has(&["INT"]) => Self::Numeric,
            () if has(&["CHAR", "CLOB", "TEXT"]) => Self::Text,
            () if has(&["BLOB"]) => Self::Blob,
            () if has(&["REAL", "FLOA", "DOUB"]) => Self::Real,
            () if declared.is_empty() || declared.eq_ignore_ascii_case("ANY") => Self::Untyped,
            () => Self::Numeric,
        }
    }

    fn value(self, json: &str, column: &str) -> Result<Value> {
        Ok(match json.as_bytes().first() {
            Some(b'n') => Value::Null,
            Some(b't' | b'f') if self != Self::Text => Value::Integer((json == "true").into()),
            Some(b'-' | b'0'..=b'9') if self != Self::Text => {
                match (json.parse(), json.parse::<f64>()) {
                    (Ok(integer), _) => Value::Integer(integer),
                    (_, Ok(real))
                        if real.is_finite()
                            && (self == Self::Real
                                || digits(json) == digits(&format!("{real:e}"))) =>
                    {
                        Value::Real(real)
                    }
                    _ => {
                        return Err(bad_row(format!(
                            "{column:?} would round a number; make it TEXT to keep every digit, or REAL"
                        )));
                    }
                }
            }
            _ => match text_of(json)? {
                hex if self == Self::Blob && hex.starts_with("\\x") => Value::Blob(
                    from_hex(&hex[2..])
                        .ok_or_else(|| bad_row(format!("{column:?} has bad hexadecimal digits")))?,
                ),
                other => {
                    // SQLite makes a number of such text, and would round that too.
                    let number = other.trim().trim_start_matches('+');
                    if self == Self::Numeric
                        && number.parse::<f64>().is_ok()
                        && number.contains(|c: char| c.is_ascii_digit())
                    {
                        self.value(
                            &number
                                .strip_prefix('.')
                                .map_or(number.to_owned(), |it| format!("0.{it}")),
                            column,
                        )?;
                    }
                    Value::Text(other.into_owned())
                }
            },
        })
    }
}

/// A number's significant digits.
fn digits(number: &str) -> String {
    let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
    mantissa.replace(['-', '.'], "").trim_matches('0').to_owned()
}

fn from_hex(text: &str) -> Option<Vec<u8>> {
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let byte = |pair: &[u8]| Some((digit(*pair.first()?)? << 4 | digit(*pair.get(1)?)?) as u8);
    text.as_bytes().chunks(2).map(byte).collect()
}

struct Table {
    /// Quoted.
    name: String,
    shape: Shape,
    affinities: Vec<Affinity>,
}

impl Table {
    fn describe(db: &rusqlite::Connection, name: &StreamName) -> Outcome<Self> {
        let mut statement = db.prepare_cached(
            "SELECT name, type, pk, hidden FROM pragma_table_xinfo(?) ORDER BY cid",
        )?;
        let (mut names, mut key, mut affinities) = (Vec::new(), Vec::new(), Vec::new());
        for column in statement
            .query_map([name.as_str()], |row| <(String, String, i64, i64)>::try_from(row))?
        {
            let (name, declared, place_in_key, hidden) = column?;
            key.extend((place_in_key > 0).then_some(names.len()));
            names.push(name);
            affinities.push(if hidden > 0 { Affinity::Generated } else { Affinity::of(&declared) });
        }
        match (names.is_empty(), key.is_empty()) {
            (true, _) => Err(no_such_table(name).into()),
            (_, true) => Err(no_primary_key(name).into()),
            _ => Ok(Self { name: quoted(name), shape: Shape::new(names, key), affinities }),
        }
    }

    /// `OR ABORT` overrides a table's own clause, which could drop the row in silence or end the transaction.
    fn statement(&self, is_deletion: bool, columns: &[usize]) -> String {
        let list = |places: &[usize], separator, form: fn(&str) -> String| {
            Vec::from_iter(places.iter().map(|&place| form(&quoted(&self.shape.names[place]))))
                .join(separator)
        };
        if is_deletion {
            return format!(
                "DELETE FROM {} WHERE {}",
                self.name,
                list(columns, " AND ", |it| format!("{it} = ?"))
            );
        }
        format!(
            "INSERT OR ABORT INTO {} ({}) VALUES ({}) ON CONFLICT ({}) DO UPDATE SET {}",
            self.name,
            list(columns, ", ", str::to_owned),
            list(columns, ", ", |_| "?".to_owned()),
            list(&self.shape.key, ", ", str::to_owned),
            list(columns, ", ", |it| format!("{it} = excluded.{it}")),
        )
    }

    /// `last` is the statement for the previous row, with its columns and whether it deleted.
    fn write(
        &self,
        db: &rusqlite::Connection,
        record: &Record,
        last: &mut (String, Vec<usize>, bool),
    ) -> Outcome<()> {
        let Change { is_deletion, values } = self.shape.change(record)?;
        let is_written = |place: &usize| {
            values[*place].is_some() && self.affinities[*place] != Affinity::Generated
        };
        let columns = Vec::from_iter((0..values.len()).filter(is_written));
        let value = |&place: &usize| {
            self.affinities[place]
                .value(values[place].as_deref().unwrap_or("null"), &self.shape.names[place])
        };
        let parameters = columns.iter().map(value).collect::<Result<Vec<_>>>()?;
        if (&last.1, last.2) != (&columns, is_deletion) {
            *last = (self.statement(is_deletion, &columns), columns, is_deletion);
        }
        db.prepare_cached(&last.0)?
            .execute(rusqlite::params_from_iter(parameters))
            .map(drop)
            .map_err(|error| {
                use ErrorCode::*;
                match error.sqlite_error_code() {
                    Some(ConstraintViolation | TypeMismatch | TooBig) if !db.is_autocommit() => {
                        bad_row("the table refused the row").with_source(error.to_string()).into()
                    }
                    _ => error.into(),
                }
            })
    }
}

/// A row that is refused changes nothing, and the others are written.
pub(crate) fn write_rows(db: &Connection, rows: &[(ShardId, Record)]) -> Outcome<Written> {
    let mut written = Vec::with_capacity(rows.len());
    for run in rows.chunk_by(|a, b| a.0.stream() == b.0.stream()) {
        let (table, mut last) = (Table::describe(db, run[0].0.stream())?, Default::default());
        for (shard, record) in run {
            written.push(match table.write(db, record, &mut last) {
                Err(Failure::Ours(error)) => Err(error.with_stream(shard.stream())),
                result => result.map(|()| Ok(None))?,
            });
        }
    }
    Ok(written)
}

pub(crate) async fn check_table(sqlite: &Sqlite, table: &StreamName) -> Result<u32> {
    let name = table.clone();
    let is_there = sqlite.database.read(move |db| Table::describe(db, &name).map(|_| true)).await?;
    if is_there { Ok(1) } else { Err(no_such_table(table).with_server(sqlite.address.server())) }
}

#[derive(Clone)]
pub(crate) struct TableSink(pub(crate) Sqlite);

impl fmt::Debug for TableSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[async_trait]
impl Backend for TableSink {
    fn address(&self) -> &Address {
        &self.0.address
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::of(&[Capability::Transactions])
    }

    fn check_record(&self, record: &Record) -> Result<()> {
        self.0.check_record(record)
    }

    async fn shard_counts(
        &self,
        tables: &[StreamName],
        _: Option<u32>,
    ) -> Result<Vec<Option<u32>>> {
        Ok(vec![Some(1); tables.len()])
    }

    async fn writer(&self, settings: &WriterSettings) -> Result<Box<dyn Writer>> {
        if let Some(table) = settings.anchor() {
            check_table(&self.0, table).await?;
        }
        Ok(Box::new(self.clone()))
    }

    async fn queue(&self, _: &Subscription) -> Result<Box<dyn Queue>> {
        Err(cannot_read(self.address(), "read the table in SQL"))
    }

    async fn open_session(
        &self,
        application: &str,
        settings: &WriterSettings,
    ) -> Result<Option<Arc<dyn SessionStore>>> {
        let targets = Targets::new(self.address(), true, settings);
        Ok(Some(Arc::new(SqliteSession::new(self.0.clone(), application, targets))))
    }

    fn streams_beside_tables(&self) -> Option<Arc<dyn Backend>> {
        Some(Arc::new(self.0.clone()))
    }
}

#[async_trait]
impl Writer for TableSink {
    async fn prepare(&mut self, table: &StreamName, _: Option<u32>) -> Result<u32> {
        check_table(&self.0, table).await
    }

    async fn write(&mut self, batch: &Batch) -> Result<Pending> {
        let batch = batch.clone();
        let answer = self
            .0
            .database
            .writer
            .submit(Access::Update, move |db| write_rows(db, batch.records()))
            .await?;
        // The worker has done the waiting. A retry from above could overtake a later batch.
        Ok(Box::pin(async { answer.await.map_err(|error| error.with_retryable(false)) }))
    }
}
