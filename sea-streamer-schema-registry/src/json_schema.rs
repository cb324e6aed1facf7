//! JSON Schema. Its payloads are plain JSON.

use jsonschema::{Retrieve, Uri, Validator};
use sea_streamer_types::{BoxError, Result};
use serde_json::Value;

use crate::{error::misfit, schema::Dependencies};

pub(crate) struct JsonSchema {
    validator: Validator,
    pub(crate) title: Option<String>,
}

/// A `$ref` leads to one of these, and never to a file or the network.
struct References(Dependencies);

impl Retrieve for References {
    fn retrieve(&self, uri: &Uri<String>) -> Result<Value, BoxError> {
        let is_it = |name: &str| {
            uri == name
                || uri.as_str().ends_with(&format!("/{}", name.trim_start_matches(['.', '/'])))
        };
        let found =
            self.0.iter().filter(|(name, _)| is_it(name)).max_by_key(|(name, _)| name.len());
        Ok(serde_json::from_str(&found.ok_or("it is not among the schema's references")?.1)?)
    }
}

impl JsonSchema {
    pub(crate) fn new(text: &str, others: &Dependencies) -> Result<Self, BoxError> {
        let schema: Value = serde_json::from_str(text)?;
        let validator =
            jsonschema::options().with_retriever(References(others.clone())).build(&schema);
        let title = schema["title"].as_str().map(str::to_owned);
        Ok(Self { validator: validator.map_err(|cause| cause.to_string())?, title })
    }

    pub(crate) fn check(&self, json: &[u8]) -> Result<()> {
        let value: Value = serde_json::from_slice(json).map_err(misfit)?;
        let problem = |cause: jsonschema::ValidationError<'_>| {
            misfit(format_args!("at {:?}, {}", cause.instance_path().as_str(), cause.masked()))
        };
        self.validator.validate(&value).map_err(problem)
    }
}
