use std::collections::HashMap;

use sea_streamer::{
    ConsumerOptions, Error, ErrorKind, Message, Record, Result, StreamUrl, Streamer,
    stdio::{Format, StdioOptions, StdioStreamer},
};
use serde_json::value::RawValue;

use crate::args::Produce;

pub(crate) async fn run(args: Produce, format: Format) -> Result<()> {
    let mut url = "stdio://".parse::<StreamUrl>()?.with_option("blank", &args.blank);
    if let Some(limit) = &args.max_line {
        url = url.with_option("max_line", limit);
    }
    // Whatever stream a line came from, it is meant for the stream that the command names.
    let stdin =
        StdioStreamer::connect_with(url, StdioOptions::new().format(format).any_stream(true))
            .await?;
    let lines = stdin.consumer(&["stdin"], ConsumerOptions::new()).await?;
    let producer = sea_streamer::producer(&args.url).await?;

    let mut count = 0_u64;
    let convert = |message: &Message| {
        count += 1;
        let mut record = Record::from(message);
        if let Some(field) = &args.key_field {
            let key = key_in(message, field)
                .map_err(|error| error.context(format_args!("input message {count}")))?;
            record = record.with_key(key);
        }
        Ok(args
            .headers
            .iter()
            .fold(record, |record, (name, value)| record.with_header(name, value)))
    };
    crate::relay::copy(lines, producer, &args.url, convert).await
}

/// A string's content, or any other value as it was spelt.
fn key_in(message: &Message, field: &str) -> Result<String> {
    let invalid = |problem: String| Error::new(ErrorKind::InvalidData, problem);
    let object: HashMap<String, &RawValue> =
        serde_json::from_slice(message.payload().unwrap_or_default()).map_err(|cause| {
            invalid("--key-field needs a JSON object".into()).with_source(cause)
        })?;
    let value = object.get(field).map(|value| value.get()).filter(|value| *value != "null");
    let value =
        value.ok_or_else(|| invalid(format!("the key field {field:?} is missing or null")))?;
    Ok(serde_json::from_str(value).unwrap_or_else(|_| value.to_owned()))
}
