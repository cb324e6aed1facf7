//! Finding the schemas that a value is written and read with.

use std::{hash::Hash, sync::Arc};

use prost_reflect::MessageDescriptor;
use sea_streamer_types::{Message, Record, Result, StreamName, codec::SCHEMA_HEADERS};

use crate::{
    Schema, SchemaError, SchemaRegistry, Subjects, Writing,
    avro::Avro,
    client::Client,
    compiled::{Compiled, Kind},
    error::wrong,
    frame::{SchemaId, read_indexes, write_indexes},
    json_schema::JsonSchema,
    registry::{Key, Known, find_or_register},
};

/// Reads and writes serde types, in whichever format their schema has. Cheap to clone.
///
/// Protobuf goes through its JSON form, with the fields' names as they are declared; [`prost`](Self::prost)
/// is faster. An option in the registry's URL overrides the method of the same name.
#[derive(Clone, Debug)]
#[must_use]
pub struct SchemaCodec {
    registry: SchemaRegistry,
    settings: Arc<Settings>,
    /// Of the settings, so that codecs that are alike share their entries in the cache.
    hash: u128,
}

#[derive(Clone, Debug, Default, Hash)]
struct Settings {
    schema: Option<Schema>,
    record: Option<String>,
    is_for_keys: bool,
    subjects: Subjects,
    writing: Writing,
    id_in_header: bool,
}

/// What a message's bytes are to be read with.
pub(crate) enum Reading<'a> {
    /// The writer's schema, and the reader's.
    Avro(&'a Avro, &'a Avro),
    Protobuf(MessageDescriptor),
    /// The reader's schema, if it has one.
    Json(Option<&'a JsonSchema>),
}

/// What a value is to be written with.
pub(crate) enum Target<'a> {
    Avro(&'a Avro),
    Protobuf(MessageDescriptor),
    Json(&'a JsonSchema),
}

impl SchemaCodec {
    pub(crate) fn new(registry: SchemaRegistry) -> Self {
        Self { registry, settings: Arc::default(), hash: 0 }.with(|_| {})
    }

    fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        let (settings, url) = (Arc::make_mut(&mut self.settings), self.registry.overrides());
        change(settings);
        settings.subjects = url.subjects.unwrap_or(settings.subjects);
        settings.writing = url.writing.unwrap_or(settings.writing);
        settings.id_in_header = url.id_in_header.unwrap_or(settings.id_in_header);
        let mut hasher = xxhash_rust::xxh3::Xxh3::new();
        settings.hash(&mut hasher);
        Self { hash: hasher.digest128(), ..self }
    }

    /// The program's own schema. Messages are read as this, whichever they were written with, and by default
    /// it is registered and written with.
    pub fn schema(self, schema: Schema) -> Self {
        self.with(|settings| settings.schema = Some(schema))
    }

    /// The type of Protobuf message to write and to expect, which by default is the first in its file. For any
    /// format, it is the name in a [subject](Self::subjects) if the codec has no schema.
    pub fn record(self, name: impl Into<String>) -> Self {
        self.with(|settings| settings.record = Some(name.into()))
    }

    /// Makes it a codec for keys, which have a subject and a header of their own.
    pub fn for_keys(self) -> Self {
        self.with(|settings| settings.is_for_keys = true)
    }

    /// `subjects=topic|record|topic-record`.
    pub fn subjects(self, subjects: Subjects) -> Self {
        self.with(|settings| settings.subjects = subjects)
    }

    /// `writing=register|registered|latest`.
    pub fn writing(self, writing: Writing) -> Self {
        self.with(|settings| settings.writing = writing)
    }

    /// Writes the schema's GUID in a header, and nothing before the payload. Both forms are always read.
    pub fn id_in_header(self, in_header: bool) -> Self {
        self.with(|settings| settings.id_in_header = in_header)
    }

    /// Has `read` make a value of `bytes`, which are the message's payload or its key.
    #[inline]
    pub(crate) async fn read<T>(
        &self,
        bytes: &[u8],
        message: &Message,
        read: impl FnOnce(Reading<'_>, &[u8]) -> Result<T>,
    ) -> Result<T> {
        let header = message.header(self.settings.header());
        let (id, mut rest) = SchemaId::read(header.unwrap_or(bytes))?;
        let by_id =
            || move |client: &Client| Compiled::new(client, &client.by_id(id)?).map(Known::from);
        let writer = self.registry.get(Key::Id(id), by_id).await?;
        let own = match &self.settings.schema {
            Some(schema) => {
                let plan = || {
                    let schema = schema.clone();
                    move |client: &Client| compile_own(client, &schema).map(Known::from)
                };
                Some(self.registry.get(Key::Own(self.hash), plan).await?)
            }
            None => None,
        };
        let reading = match (&writer.schema.kind, own.as_ref().map(|own| &own.schema.kind)) {
            (Kind::Avro(writer), None) => Reading::Avro(writer, writer),
            (Kind::Avro(writer), Some(Kind::Avro(reader))) => Reading::Avro(writer, reader),
            (Kind::Json(_), None) => Reading::Json(None),
            (Kind::Json(_), Some(Kind::Json(reader))) => Reading::Json(Some(reader)),
            (Kind::Protobuf(file), reader @ (None | Some(Kind::Protobuf(_)))) => {
                let (written, name) =
                    (file.at(&read_indexes(&mut rest)?)?, self.settings.record.as_deref());
                let wanted = match (reader, name) {
                    (Some(Kind::Protobuf(reader)), _) => reader.message(name)?,
                    (_, Some(_)) => file.message(name)?,
                    (_, None) => written.clone(),
                };
                // Protobuf makes something of nearly any bytes.
                if written.name() != wanted.name() {
                    let (written, wanted) = (written.full_name(), wanted.full_name());
                    return Err(SchemaError::Incompatible
                        .because(format_args!("it is a {written}, and no {wanted}")));
                }
                Reading::Protobuf(wanted)
            }
            (written, wanted) => {
                let (written, wanted) = (written.format(), wanted.map_or("", Kind::format));
                return Err(SchemaError::Incompatible
                    .because(format_args!("it is {written}, and the codec's is {wanted}")));
            }
        };
        read(reading, if header.is_some() { bytes } else { rest })
    }

    pub(crate) async fn writer(&self, stream: &StreamName) -> Result<Writer<'_>> {
        let plan = || {
            let (settings, stream) = (self.settings.clone(), stream.clone());
            move |client: &Client| settings.find_target(client, &stream)
        };
        let known = self.registry.get(Key::Writing(self.hash, stream.clone()), plan).await?;
        Ok(Writer { settings: &self.settings, known })
    }
}

pub(crate) struct Writer<'a> {
    settings: &'a Settings,
    known: Arc<Known>,
}

impl Writer<'_> {
    /// Has `write` append a value, and frames that.
    pub(crate) fn write(
        &self,
        write: impl FnOnce(Target<'_>, &mut Vec<u8>) -> Result<()>,
    ) -> Result<Record> {
        let Known { schema, frame, message, .. } = &*self.known;
        let target = match &schema.kind {
            Kind::Avro(avro) => Target::Avro(avro),
            Kind::Protobuf(file) => Target::Protobuf(file.message(message.as_deref())?),
            Kind::Json(json) => Target::Json(json),
        };
        let mut payload = Vec::with_capacity(128);
        if self.settings.id_in_header {
            write(target, &mut payload)?;
            return Ok(Record::new(payload).with_header(self.settings.header(), frame));
        }
        payload.extend_from_slice(frame);
        write(target, &mut payload).map(|()| Record::new(payload))
    }
}

fn compile_own(client: &Client, schema: &Schema) -> Result<Compiled> {
    Compiled::new(client, schema).map_err(|error| error.context("the codec's own schema"))
}

impl Settings {
    fn header(&self) -> &'static str {
        SCHEMA_HEADERS[usize::from(!self.is_for_keys)]
    }

    fn subject(&self, stream: &str, record: Option<&str>) -> Result<String> {
        let record = record.ok_or_else(|| {
            wrong("subjects= needs the record's name: give the codec a schema with a name or a title, or name the record")
        });
        match self.subjects {
            Subjects::Topic => {
                Ok(format!("{stream}-{}", if self.is_for_keys { "key" } else { "value" }))
            }
            Subjects::Record => record.map(str::to_owned),
            Subjects::TopicRecord => record.map(|record| format!("{stream}-{record}")),
        }
    }

    fn find_target(&self, client: &Client, stream: &str) -> Result<Known> {
        let own = self.schema.as_ref().map(|schema| compile_own(client, schema)).transpose()?;
        let named = own.as_ref().map(|own| own.record_name(self.record.as_deref())).transpose()?;
        let message = named.flatten().or(self.record.clone());
        let subject = self.subject(stream, message.as_deref())?;
        let own = self.schema.as_ref().zip(own).filter(|_| self.writing != Writing::Latest);
        let entry = match &own {
            Some((schema, own)) => {
                find_or_register(client, &subject, schema, own, self.writing == Writing::Register)?
            }
            None => client.version(&subject, None)?,
        };
        let no_guid = || {
            wrong(
                "id_in_header=true needs a registry that has GUIDs, as Confluent's has from version 8",
            )
        };
        let id = match self.id_in_header {
            true => SchemaId::Guid(entry.guid().ok_or_else(no_guid)?),
            false => SchemaId::Number(entry.id.ok_or_else(|| client.garbled())?),
        };
        let (is_latest, mut frame) = (own.is_none(), id.write());
        let schema = own
            .map_or_else(|| Compiled::new(client, &client.schema_in(entry)?), |(_, own)| Ok(own))?;
        if let Kind::Protobuf(file) = &schema.kind {
            write_indexes(&file.indexes_of(&file.message(message.as_deref())?), &mut frame);
        }
        Ok(Known { schema, frame, message, is_latest })
    }
}
