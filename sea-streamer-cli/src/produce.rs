use std::collections::HashMap;

use sea_streamer::{
    ConsumerOptions, Error, ErrorKind, Message, Record, Result, StreamUrl, Streamer,
    stdio::{Format, StdioOptions, StdioStreamer},
};
use serde_json::value::RawValue;

use crate::{
    args::Produce,
    consume::BATCH,
    shutdown::{Losses, Shutdown},
};

pub(crate) async fn run(args: Produce, format: Format) -> Result<()> {
    let mut url = "stdio://".parse::<StreamUrl>()?.with_option("blank", &args.blank);
    if let Some(limit) = &args.max_line {
        url = url.with_option("max_line", limit);
    }
    // Whatever stream a line came from, it is meant for the stream that the command names.
    let stdin =
        StdioStreamer::connect_with(url, StdioOptions::new().format(format).any_stream(true))
            .await?;
    let mut lines = stdin.consumer(&["stdin"], ConsumerOptions::new()).await?;
    let producer = sea_streamer::producer(&args.url).await?;

    let mut count = 0_u64;
    let mut convert = |message: &Message| -> Result<Record> {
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
    let shutdown = Shutdown::when_writing_to(&args.url)?;
    let sent: Result<()> = async {
        while let Some(batch) =
            shutdown.next_batch(&mut lines, BATCH, &mut Losses::default()).await?
        {
            // Where lines are JSON, one of spaces is as blank as an empty one.
            let is_blank = |message: &&Message| {
                args.key_field.is_some()
                    && message.payload().is_some_and(|line| line.trim_ascii().is_empty())
            };
            for message in batch.iter().filter(|message| !is_blank(message)) {
                producer.send(convert(message)?).await?;
            }
            // A failure should end the command now, not when stdin does.
            producer.flush().await?;
        }
        Ok(())
    }
    .await;
    producer.close().await.and(sent)
}

/// A string's content, or any other value as it was spelt.
fn key_in(message: &Message, field: &str) -> Result<String> {
    let invalid = |problem: String| Error::new(ErrorKind::InvalidData, problem);
    let object: HashMap<String, &RawValue> =
        serde_json::from_slice(message.payload().unwrap_or_default()).map_err(|cause| {
            invalid("--key-field needs a JSON object".into())
                .with_source(cause.to_string().replace(" line 1 column", " column"))
        })?;
    let value = object.get(field).map(|value| value.get()).filter(|value| *value != "null");
    let value =
        value.ok_or_else(|| invalid(format!("the key field {field:?} is missing or null")))?;
    Ok(serde_json::from_str(value).unwrap_or_else(|_| value.to_owned()))
}
