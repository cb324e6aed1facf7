//! Headers as JSON that SQL can query: `[["name", "text"], ["name", null], ["name", {"base64": "…"}]]`.

use base64::prelude::{BASE64_STANDARD, Engine};
use sea_streamer_types::Header;
use serde_json::{Value, json};

pub fn encode(headers: &[Header]) -> Option<String> {
    let value = |bytes| {
        str::from_utf8(bytes)
            .map_or_else(|_| json!({ "base64": BASE64_STANDARD.encode(bytes) }), Value::from)
    };
    let pairs = headers.iter().map(|header| json!([header.name(), header.value().map(value)]));
    (!headers.is_empty()).then(|| pairs.collect::<Value>().to_string())
}

pub fn decode(text: &[u8]) -> Option<Vec<Header>> {
    let header = |(name, value): (String, Value)| {
        let value = match value {
            Value::Null => None,
            Value::String(text) => Some(text.into()),
            other => Some(BASE64_STANDARD.decode(other["base64"].as_str()?).ok()?.into()),
        };
        Some(Header::new(name, value))
    };
    serde_json::from_slice::<Vec<_>>(text).ok()?.into_iter().map(header).collect()
}
