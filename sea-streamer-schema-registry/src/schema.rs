use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub(crate) enum Format {
    #[default]
    Avro,
    Protobuf,
    Json,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Reference {
    pub(crate) name: String,
    pub(crate) subject: String,
    /// A registry has -1 for the latest.
    pub(crate) version: i64,
}

/// A schema's text, and the others that it refers to. It is checked when it is first used.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Schema {
    pub(crate) format: Format,
    pub(crate) text: String,
    pub(crate) references: Vec<Reference>,
}

impl Schema {
    fn new(format: Format, text: String) -> Self {
        Self {
            format,
            text: text.trim_start_matches('\u{feff}').to_owned(),
            references: Vec::new(),
        }
    }

    /// As in an `.avsc` file.
    pub fn avro(text: impl Into<String>) -> Self {
        Self::new(Format::Avro, text.into())
    }

    /// As in a `.proto` file. It can import those under `google/protobuf/`, `google/type/` and `confluent/`
    /// without a [`reference`](Self::reference).
    pub fn protobuf(text: impl Into<String>) -> Self {
        Self::new(Format::Protobuf, text.into())
    }

    /// A JSON Schema.
    pub fn json(text: impl Into<String>) -> Self {
        Self::new(Format::Json, text.into())
    }

    /// Says where the registry has what this schema calls `name`: an Avro type, an import's path or a `$ref`.
    #[must_use]
    pub fn reference(
        mut self,
        name: impl Into<String>,
        subject: impl Into<String>,
        version: u32,
    ) -> Self {
        self.references.push(Reference {
            name: name.into(),
            subject: subject.into(),
            version: version.into(),
        });
        self
    }
}

/// The texts of all that a schema refers to, by name. Each comes after those that it refers to in turn.
pub(crate) type Dependencies = Vec<(String, String)>;
