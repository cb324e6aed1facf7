//! Rows and their changes, as messages.

use bytes::Bytes;
use sea_streamer_sql::table::JSON_NULLS;
use sea_streamer_types::{
    Error, ErrorKind, Message, Record, Result, Sequence, ShardId, StreamName, Timestamp,
};

use super::{
    feed::Output,
    json::{self, Form, Scalar},
    pgoutput::{Change, Value},
    record::CaptureName,
};
use crate::{OnTruncate, database::Database};

/// PostgreSQL counts time from the year 2000.
const EPOCH_MILLIS: i64 = 946_684_800_000;
const START_AGAIN: &str =
    "reset the group, or with exactly-once the application, to earliest for a new snapshot";

fn refused(problem: String) -> Error {
    Error::new(ErrorKind::Unsupported, problem)
}

#[derive(PartialEq)]
struct Column {
    name: String,
    /// Its name in JSON, with the colon.
    member: Vec<u8>,
    form: Form,
}

#[derive(PartialEq)]
pub(super) struct Layout {
    columns: Vec<Column>,
    /// The places of the key's columns, in the order of their names, as a `JsonKey` has them.
    key: Vec<usize>,
}

impl Layout {
    pub(super) async fn new(
        database: &Database,
        described: &[(String, u32)],
        key: &[String],
    ) -> Result<Self> {
        let mut columns = Vec::new();
        for (name, oid) in described {
            let mut member = Vec::new();
            json::write_string(name, &mut member);
            member.push(b':');
            columns.push(Column {
                name: name.clone(),
                member,
                form: Form::of(database, *oid).await?,
            });
        }
        let place = |name: &String| {
            // The next start finds that the key has changed, and reports it.
            let missing = || {
                Error::new(
                    ErrorKind::Unavailable,
                    format!("the primary key has lost its column {name:?}"),
                )
            };
            columns.iter().position(|column| column.name == *name).ok_or_else(missing)
        };
        Ok(Self { key: key.iter().map(place).collect::<Result<_>>()?, columns })
    }

    fn object(
        &self,
        places: impl Iterator<Item = usize> + Clone,
        tuple: &[Value<'_>],
    ) -> Result<Bytes> {
        if tuple.len() != self.columns.len() {
            return Err(Error::new(
                ErrorKind::InvalidData,
                "the server sent a row that does not fit its table",
            ));
        }
        let size = |place: usize| {
            self.columns[place].member.len()
                + 8
                + if let Value::Text(text) = tuple[place] { text.len() } else { 0 }
        };
        let mut json = Vec::with_capacity(places.clone().map(size).sum());
        for place in places {
            let Column { name, member, form } = &self.columns[place];
            json.push(if json.is_empty() { b'{' } else { b',' });
            json.extend_from_slice(member);
            match tuple[place] {
                Value::Null => json.extend_from_slice(b"null"),
                Value::Text(text) => form.write(text, &mut json),
                Value::Unchanged => {
                    return Err(refused(format!(
                        "an update has left out the large value of {name:?}, which it did not change; give the table \
                         REPLICA IDENTITY FULL, and {START_AGAIN}"
                    )));
                }
            }
        }
        json.push(b'}');
        Ok(json.into())
    }

    fn key(&self, tuple: &[Value<'_>]) -> Result<Bytes> {
        if self.key.iter().any(|&place| tuple.get(place) == Some(&Value::Null)) {
            return Err(refused(format!(
                "a change lacks its primary key; give the table REPLICA IDENTITY FULL, and {START_AGAIN}"
            )));
        }
        self.object(self.key.iter().copied(), tuple)
    }

    fn record(&self, template: &Record, tuple: &[Value<'_>]) -> Result<Record> {
        let record = template
            .clone()
            .with_payload(self.object(0..tuple.len(), tuple)?)
            .with_key(self.key(tuple)?);
        let is_json_null = |(column, value): &(&Column, &Value<'_>)| {
            column.form.scalar == Scalar::Json
                && matches!(value, Value::Text(text) if text.trim() == "null")
        };
        let json_nulls = Vec::from_iter(
            self.columns.iter().zip(tuple).filter(is_json_null).map(|(it, _)| &*it.name),
        );
        match json_nulls.is_empty() {
            true => Ok(record),
            false => {
                Ok(record.with_header(JSON_NULLS, serde_json::Value::from(json_nulls).to_string()))
            }
        }
    }

    pub(super) fn snapshot_record(&self, template: &Record, row: &str) -> Result<Record> {
        let fields = json::fields(row);
        self.record(
            template,
            &Vec::from_iter(fields.iter().map(|it| it.as_deref().map_or(Value::Null, Value::Text))),
        )
    }
}

#[derive(Clone, Copy)]
enum Operation {
    Insert,
    Update,
    Delete,
}

pub(super) struct Changes<'a> {
    database: &'a Database,
    shard: ShardId,
    key_columns: &'a [String],
    described: Vec<(String, u32)>,
    layout: Option<Layout>,
    /// Otherwise, an update of the key would look like one of another row.
    sends_old_keys: bool,
    /// That of the transaction's next message.
    sequence: Sequence,
    time: Timestamp,
    /// For each operation, a record with its headers, which the transaction's messages share.
    templates: [Option<Record>; 3],
}

impl<'a> Changes<'a> {
    pub(super) fn new(
        database: &'a Database,
        name: &CaptureName,
        key_columns: &'a [String],
    ) -> Self {
        Self {
            database,
            shard: ShardId::new(&name.table, 0),
            key_columns,
            described: Vec::new(),
            layout: None,
            sends_old_keys: true,
            sequence: super::BEGINNING,
            time: Timestamp::from_millis(0),
            templates: Default::default(),
        }
    }

    pub(super) fn template(operation: &str, table: &StreamName, time: Timestamp) -> Record {
        Record::tombstone()
            .with_header("cdc-operation", operation)
            .with_header("cdc-table", table.as_str())
            .with_header("cdc-commit-time", time.to_string())
    }

    pub(super) fn begin(&mut self, commit_position: u64, commit_micros: i64) {
        self.sequence = Sequence::pair(commit_position, 0);
        let time = Timestamp::from_millis(commit_micros / 1000 + EPOCH_MILLIS);
        if std::mem::replace(&mut self.time, time) != time {
            self.templates = Default::default();
        }
    }

    pub(super) async fn describe(
        &mut self,
        columns: Vec<(String, u32)>,
        identity: &[String],
    ) -> Result<()> {
        self.sends_old_keys = self.key_columns.iter().all(|name| identity.contains(name));
        if columns != self.described {
            if self.layout.is_some() {
                tracing::warn!(
                    "the columns of {:?} have changed; each row has the new ones from its next change on",
                    self.shard.stream()
                );
            }
            self.layout = Some(Layout::new(self.database, &columns, self.key_columns).await?);
            self.described = columns;
        }
        Ok(())
    }

    pub(super) fn take(&mut self, change: Change<'_>, output: &mut Output<'_>) -> Result<()> {
        match change {
            Change::Insert(row) => self.emit(Operation::Insert, &row, output),
            Change::Update { .. } | Change::Delete(_) if !self.sends_old_keys => Err(refused(format!(
                "a change was made while the replica identity lacked the primary key; give the table REPLICA IDENTITY FULL, and {START_AGAIN}"
            ))),
            Change::Delete(row) => self.emit(Operation::Delete, &row, output),
            Change::Update { old: None, new } => self.emit(Operation::Update, &new, output),
            Change::Update { old: Some(old), mut new } => {
                // A large value is never null, so a null in the old row is one that was not sent.
                let left_out = new.iter_mut().zip(&old).filter(|(new, old)| **new == Value::Unchanged && **old != Value::Null);
                left_out.for_each(|(new, old)| *new = *old);
                let key = self.layout.as_ref().map_or(&[][..], |layout| &layout.key);
                if key.iter().all(|&place| old.get(place) == new.get(place)) {
                    return self.emit(Operation::Update, &new, output);
                }
                self.emit(Operation::Delete, &old, output)?;
                self.emit(Operation::Insert, &new, output)
            }
            Change::Truncate if self.database.target.options.on_truncate == OnTruncate::Skip => {
                tracing::warn!("{:?} was truncated, and a copy of it keeps the rows", self.shard.stream());
                Ok(())
            }
            Change::Truncate => Err(refused(
                "the table was truncated, which names no row; empty its copies, and go on with on_truncate=skip".into(),
            )),
            Change::Relation(..) | Change::Other => Ok(()),
        }
    }

    fn emit(
        &mut self,
        operation: Operation,
        tuple: &[Value<'_>],
        output: &mut Output<'_>,
    ) -> Result<()> {
        let undescribed = || {
            Error::new(ErrorKind::InvalidData, "the server sent a row before its table's columns")
        };
        let layout = self.layout.as_ref().ok_or_else(undescribed)?;
        let name = ["insert", "update", "delete"][operation as usize];
        let template = self.templates[operation as usize]
            .get_or_insert_with(|| Self::template(name, self.shard.stream(), self.time));
        let record = match operation {
            Operation::Delete => template.clone().with_key(layout.key(tuple)?),
            _ => layout.record(template, tuple)?,
        };
        output.push(Message::new(self.shard.clone(), self.sequence, self.time, record));
        self.sequence = self.sequence.successor();
        Ok(())
    }
}
