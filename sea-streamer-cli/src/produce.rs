use std::io::IsTerminal;

use futures::FutureExt;
use sea_streamer::{
    BadLine, Consumer, ConsumerOptions, Error, ErrorKind, Message, Record, Result, StreamUrl,
    Streamer,
    stdio::{Format, StdioOptions, StdioStreamer},
};

use crate::{
    args::Produce,
    consume::BATCH,
    csv_rows::CsvRows,
    keys::{as_text, key_in, split_off_key},
    progress,
    schemas::Schemas,
    shutdown::{Losses, Shutdown, is_stdio},
    terminal::hint,
    wrong,
};

const DEFAULT_MAX_LINE: usize = 16 << 20;

/// CSV comes as raw lines of JSON.
async fn open_stdin(args: &Produce, format: Format, is_csv: bool, blank: &str) -> Result<Consumer> {
    let mut url = "stdio://".parse::<StreamUrl>()?.with_option("blank", blank);
    if let Some(limit) = &args.max_line {
        url = url.with_option("max_line", limit);
    }
    // Whatever stream a line came from, it is meant for the stream that the command names.
    let options = StdioOptions::new().format(format).any_stream(true);
    let stdin = match (is_csv, args.delimiter) {
        (false, None) => StdioStreamer::with_io(url, options, progress::Stdin, std::io::sink())?,
        (false, Some(_)) => return Err(wrong("--delimiter is for --format csv")),
        (true, _) if args.key_separator.is_some() => {
            return Err(wrong("with --format csv, name the key's column with --key-field"));
        }
        (true, delimiter) => {
            let longest = url.option("max_line")?.unwrap_or(DEFAULT_MAX_LINE);
            let rows = CsvRows::new(progress::Stdin, delimiter, longest);
            StdioStreamer::with_io(url, options, rows, std::io::sink())?
        }
    };
    stdin.consumer(&["stdin"], ConsumerOptions::new()).await
}

fn convert(args: &Produce, message: &Message, has_json_keys: bool) -> Result<Record> {
    let (mut record, line) = (Record::from(message), message.payload().unwrap_or_default());
    if let Some(field) = &args.key_field {
        match key_in(line, field)? {
            Some(key) if has_json_keys => record = record.with_key(key),
            Some(key) => record = record.with_key(as_text(key)),
            None if args.allow_null_key => {}
            None => {
                let problem = format!(
                    "the key field {field:?} is null; --allow-null-key sends such a message without a key"
                );
                return Err(Error::new(ErrorKind::InvalidData, problem));
            }
        }
    } else if let Some(separator) = &args.key_separator {
        let (key, payload) = split_off_key(line, separator)?;
        record = record.with_key(key).with_payload(payload);
    }
    record = args.shard.into_iter().fold(record, Record::with_shard);
    Ok(args.headers.iter().fold(record, |record, (name, value)| record.with_header(name, value)))
}

pub(crate) async fn run(args: Produce, format: Format, is_csv: bool) -> Result<()> {
    let schemas = Schemas::open(&args.registry, &args.files).await?;
    let has_json_keys = schemas.as_ref().is_some_and(Schemas::has_keys);
    // A line that is refused here is named by its number, so then each line must arrive here to be counted.
    let is_parsed =
        args.key_field.is_some() || args.key_separator.is_some() || is_csv || schemas.is_some();
    let blank = if is_parsed { "keep" } else { &args.blank };
    let mut lines = open_stdin(&args, format, is_csv, blank).await?;
    let producer = sea_streamer::producer(&args.url).await?;
    if std::io::stdin().is_terminal() {
        hint("Type a message on each line. Ctrl-D ends.");
    } else if progress::is_wanted(is_stdio(&args.url)?) {
        progress::follow_stdin();
    }

    let shutdown = Shutdown::when_writing_to(&args.url)?;
    let sent: Result<()> = async {
        let (mut line_number, mut losses) = (0_u64, Losses::default());
        let mut earlier = std::pin::pin!(producer.flush());
        loop {
            // A failure should end the command now, not when stdin does.
            let batch = tokio::select! {
                biased;
                batch = shutdown.next_batch(&mut lines, BATCH, &mut losses) => batch?,
                Err(error) = producer.flush() => return Err(error),
            };
            let Some(batch) = batch else { return Ok(()) };
            for message in &batch {
                line_number += 1;
                // Where lines are parsed, one of spaces is as blank as an empty one.
                if is_parsed && message.payload().is_some_and(|line| line.trim_ascii().is_empty()) {
                    continue;
                }
                let numbered = |error| BadLine::error(line_number, error);
                let mut record = convert(&args, message, has_json_keys).map_err(numbered)?;
                if let (Some(schemas), Some(stream)) = (&schemas, producer.stream()) {
                    record = schemas.encode(record, stream, &shutdown).await.map_err(numbered)?;
                }
                producer.send(record).await?;
            }
            // Input that never pauses is checked some batches behind, so that the server is kept busy.
            if let Some(flushed) = earlier.as_mut().now_or_never() {
                flushed?;
                earlier.set(producer.flush());
            }
        }
    }
    .await;
    producer.close().await.and(sent)
}
