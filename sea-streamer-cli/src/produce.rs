use std::{collections::HashMap, io::IsTerminal};

use sea_streamer::{
    ConsumerOptions, Error, ErrorKind, Message, Record, Result, StreamUrl, Streamer,
    stdio::{Format, StdioOptions, StdioStreamer},
};
use serde_json::value::RawValue;

use crate::{
    args::Produce,
    consume::BATCH,
    progress,
    shutdown::{Losses, Shutdown, is_stdio},
    terminal::hint,
};

pub(crate) async fn run(args: Produce, format: Format) -> Result<()> {
    let mut url = "stdio://".parse::<StreamUrl>()?.with_option("blank", &args.blank);
    if let Some(limit) = &args.max_line {
        url = url.with_option("max_line", limit);
    }
    // Whatever stream a line came from, it is meant for the stream that the command names.
    let options = StdioOptions::new().format(format).any_stream(true);
    let stdin = StdioStreamer::with_io(url, options, progress::Stdin, std::io::sink())?;
    let mut lines = stdin.consumer(&["stdin"], ConsumerOptions::new()).await?;
    let producer = sea_streamer::producer(&args.url).await?;
    if std::io::stdin().is_terminal() {
        hint("Type a message on each line. Ctrl-D ends.");
    } else if progress::is_wanted(is_stdio(&args.url)?) {
        progress::follow_stdin();
    }

    let mut count = 0_u64;
    let mut convert = |message: &Message| -> Result<Record> {
        count += 1;
        let mut record = Record::from(message);
        let numbered = |error: Error| error.context(format_args!("input message {count}"));
        if let Some(field) = &args.key_field {
            record = record.with_key(key_in(message, field).map_err(numbered)?);
        } else if let Some(separator) = &args.key_separator {
            let (key, payload) = split_off_key(message, separator).map_err(numbered)?;
            record = record.with_key(key).with_payload(payload);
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
            // Where lines have keys, one of spaces is as blank as an empty one.
            let is_blank = |message: &&Message| {
                (args.key_field.is_some() || args.key_separator.is_some())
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

fn split_off_key<'a>(message: &'a Message, separator: &str) -> Result<(&'a [u8], &'a [u8])> {
    let line = message.payload().unwrap_or_default();
    let place = line.windows(separator.len()).position(|part| part == separator.as_bytes());
    let missing =
        || Error::new(ErrorKind::InvalidData, format!("it lacks the key separator {separator:?}"));
    place.map(|place| (&line[..place], &line[place + separator.len()..])).ok_or_else(missing)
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
