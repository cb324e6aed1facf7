//! The registry's REST interface. Every call blocks.

use sea_streamer_net::http;
use sea_streamer_types::{Error, ErrorKind, Result, internal::Outage};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::{
    Schema, SchemaError,
    error::{brief, wrong},
    frame::SchemaId,
    options::Options,
    schema::{Dependencies, Format, Reference},
};

const MOST_DEPENDENCIES: usize = 1000;
const DEEPEST_REFERENCE: usize = 50;

/// What the registry says of a schema. Which parts it gives depends on the request.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Entry {
    pub(crate) id: Option<u32>,
    guid: Option<String>,
    pub(crate) version: Option<u32>,
    schema: Option<String>,
    schema_type: Option<Format>,
    references: Option<Vec<Reference>>,
}

impl Entry {
    pub(crate) fn guid(&self) -> Option<Uuid> {
        self.guid.as_deref()?.parse().ok()
    }
}

pub(crate) struct Client {
    http: http::Client,
    pub(crate) options: Options,
}

impl Client {
    pub(crate) fn connect(options: Options) -> Result<Self> {
        let client =
            Self { http: http::Client::new(options.tls.as_ref(), options.timeout)?, options };
        // A user may have rights on some subjects alone.
        match client.request(&["schemas", "types"], None)? {
            (200, Value::Array(_)) | (403, _) => Ok(client),
            (status @ (401 | 429 | 500..), reply) => Err(client.refusal(status, &reply)),
            (status, _) => Err(client.named(wrong(format!(
                "there is no Schema Registry here, by the status {status}; it may have a path, such as /apis/ccompat/v7"
            )))),
        }
    }

    fn named(&self, error: Error) -> Error {
        error.with_server(self.options.base.as_str().trim_end_matches('/'))
    }

    fn request(&self, path: &[&str], body: Option<String>) -> Result<(u16, Value)> {
        let mut url = self.options.base.clone();
        url.path_segments_mut().iter_mut().for_each(|all| _ = all.pop_if_empty().extend(path));
        let body = body.as_deref().map(|body| ("application/vnd.schemaregistry.v1+json", body));
        let unasked = |error: Error| self.named(error.context("cannot ask the Schema Registry"));
        let header = self.options.credentials.header().map_err(unasked)?;
        let (status, reply) =
            self.http.request(url.as_str(), header.as_deref(), body).map_err(unasked)?;
        let mut reply: Value = serde_json::from_slice(&reply).unwrap_or_default();
        // A server on the way may repeat the request in its complaint.
        let secret = header.as_deref().and_then(|header| header.split_once(' '));
        if let (Some(Value::String(words)), Some((_, secret))) = (reply.get_mut("message"), secret)
        {
            *words = words.replace(secret, "***");
        }
        Ok((status, reply))
    }

    fn refusal(&self, status: u16, reply: &Value) -> Error {
        self.named(match status {
            // What the server says here could repeat the credentials.
            401 => {
                Error::new(ErrorKind::Unauthorized, "the Schema Registry refused the credentials")
            }
            403 => Error::new(
                ErrorKind::Unauthorized,
                "the Schema Registry does not allow this user that",
            ),
            _ => Error::new(
                ErrorKind::Unavailable,
                format!("the Schema Registry answered with status {status}"),
            )
            .with_source(brief(reply["message"].as_str().unwrap_or("it gave no reason"))),
        })
    }

    /// Only the registry's own verdict on a schema is final. All else is an outage, since no message is to blame.
    fn ask<T: DeserializeOwned>(
        &self,
        path: &[&str],
        schema: Option<&Schema>,
        what: &str,
        missing: SchemaError,
    ) -> Result<T> {
        let (status, reply) = self.request(path, schema.map(body)).map_err(Outage::of)?;
        let (words, code) =
            (reply["message"].as_str().unwrap_or_default(), reply["error_code"].as_u64());
        Err(self.named(match (status, code) {
            (200, _) => return T::deserialize(&reply).map_err(|_| self.garbled()),
            (404, Some(40401..=40403)) => missing.because(what),
            // One that has no GUIDs does not know the path.
            (404, Some(_)) if matches!(path, ["schemas", "guids", _]) => missing.because(what),
            // Apicurio says that a schema exists to those who lose a race to register it.
            (409, _) if schema.is_some() && !words.ends_with("already exists.") => {
                SchemaError::Incompatible.because(format_args!("{what}: {words}"))
            }
            // A registry's codes begin with the status. Any other is from a server on the way.
            (400 | 422, Some(400 | 422 | 40000..=40099 | 42200..=42299)) if schema.is_some() => {
                SchemaError::InvalidSchema.because(format_args!("{what}: {words}"))
            }
            _ => Outage::of(self.refusal(status, &reply).context(what)),
        }))
    }

    pub(crate) fn garbled(&self) -> Error {
        Outage::of(
            self.named(Error::new(ErrorKind::Unavailable, "the answer is not a Schema Registry's")),
        )
    }

    pub(crate) fn schema_in(&self, entry: Entry) -> Result<Schema> {
        Ok(Schema {
            format: entry.schema_type.unwrap_or_default(),
            text: entry.schema.ok_or_else(|| self.garbled())?,
            references: entry.references.unwrap_or_default(),
        })
    }

    pub(crate) fn by_id(&self, id: SchemaId) -> Result<Schema> {
        let (kind, text) = match id {
            // The registry reads no such number, and would answer as if the path were wrong.
            SchemaId::Number(number @ 0x8000_0000..) => {
                return Err(self.named(SchemaError::UnknownId.because(number)));
            }
            SchemaId::Number(number) => ("ids", number.to_string()),
            SchemaId::Guid(guid) => ("guids", guid.to_string()),
        };
        self.schema_in(self.ask(
            &["schemas", kind, &text],
            None,
            &format!("schema {text}"),
            SchemaError::UnknownId,
        )?)
    }

    /// `None` is the latest.
    pub(crate) fn version(&self, subject: &str, version: Option<i64>) -> Result<Entry> {
        let version =
            version.filter(|number| *number >= 0).map_or("latest".into(), |it| it.to_string());
        let what = format!("{subject:?}, version {version}");
        self.ask(
            &["subjects", subject, "versions", &version],
            None,
            &what,
            SchemaError::UnknownSubject,
        )
    }

    pub(crate) fn register(&self, subject: &str, schema: &Schema) -> Result<Entry> {
        let what = format!("registering under {subject:?}");
        self.ask(
            &["subjects", subject, "versions"],
            Some(schema),
            &what,
            SchemaError::UnknownSubject,
        )
    }

    pub(crate) fn look_up(&self, subject: &str, schema: &Schema) -> Result<Entry> {
        let what = format!("{subject:?} with this schema");
        self.ask(&["subjects", subject], Some(schema), &what, SchemaError::UnknownSubject)
    }

    pub(crate) fn dependencies(&self, schema: &Schema) -> Result<Dependencies> {
        let mut found = Dependencies::new();
        self.add_dependencies(schema, 0, &mut found).map(|()| found)
    }

    fn add_dependencies(
        &self,
        schema: &Schema,
        depth: usize,
        found: &mut Dependencies,
    ) -> Result<()> {
        for Reference { name, subject, version } in &schema.references {
            if depth >= DEEPEST_REFERENCE || found.len() >= MOST_DEPENDENCIES {
                return Err(SchemaError::InvalidSchema
                    .because("it has over 1,000 references, or they go over 50 deep"));
            }
            if found.iter().all(|(known, _)| known != name) {
                let referred = self.schema_in(self.version(subject, Some(*version))?)?;
                self.add_dependencies(&referred, depth + 1, found)?;
                found.push((name.clone(), referred.text));
            }
        }
        Ok(())
    }
}

/// Older registries know no type, and take every schema for Avro.
fn body(Schema { format, text, references }: &Schema) -> String {
    let mut body = json!({ "schema": text });
    if *format != Format::Avro {
        body["schemaType"] = json!(format);
    }
    if !references.is_empty() {
        body["references"] = json!(references);
    }
    body.to_string()
}
