//! A schema with all that it refers to, ready to read and write with.

use sea_streamer_types::Result;

use crate::{
    Schema, SchemaError, avro::Avro, client::Client, json_schema::JsonSchema, protobuf::Protobuf,
    schema::Format,
};

pub(crate) struct Compiled {
    pub(crate) kind: Kind,
    /// Those of all the texts.
    pub(crate) bytes: usize,
}

pub(crate) enum Kind {
    Avro(Avro),
    Protobuf(Protobuf),
    Json(JsonSchema),
}

impl Kind {
    pub(crate) fn format(&self) -> &'static str {
        match self {
            Self::Avro(_) => "Avro",
            Self::Protobuf(_) => "Protobuf",
            Self::Json(_) => "JSON Schema",
        }
    }
}

impl Compiled {
    pub(crate) fn new(client: &Client, schema: &Schema) -> Result<Self> {
        let (text, others) = (&schema.text, client.dependencies(schema)?);
        let kind = match schema.format {
            Format::Avro => Avro::new(text, &others).map(Kind::Avro),
            Format::Protobuf => Protobuf::new(text, &others).map(Kind::Protobuf),
            Format::Json => JsonSchema::new(text, &others).map(Kind::Json),
        };
        Ok(Self {
            kind: kind.map_err(|cause| SchemaError::InvalidSchema.because(cause))?,
            bytes: text.len() + others.iter().map(|(_, text)| text.len()).sum::<usize>(),
        })
    }

    /// What is registered in place of the text.
    pub(crate) fn binary_form(&self) -> Option<String> {
        if let Kind::Protobuf(file) = &self.kind { Some(file.to_base64()) } else { None }
    }

    /// The full name of what it describes, or of the Protobuf message that is `wanted`.
    pub(crate) fn record_name(&self, wanted: Option<&str>) -> Result<Option<String>> {
        Ok(match &self.kind {
            Kind::Avro(avro) => avro.name(),
            Kind::Protobuf(file) => Some(file.message(wanted)?.full_name().to_owned()),
            Kind::Json(json) => json.title.clone(),
        })
    }
}
