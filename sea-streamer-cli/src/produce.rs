use std::io::IsTerminal;

use sea_streamer::{
    BadLine, ConsumerOptions, Message, Record, Result, StreamUrl, Streamer,
    stdio::{Format, StdioOptions, StdioStreamer},
};

use crate::{
    args::Produce,
    consume::BATCH,
    keys::{key_in, split_off_key},
    progress,
    shutdown::{Losses, Shutdown, is_stdio},
    terminal::hint,
};

pub(crate) async fn run(args: Produce, format: Format) -> Result<()> {
    let has_keys = args.key_field.is_some() || args.key_separator.is_some();
    // A line without its key is named by its number, so then each line must arrive here to be counted.
    let blank = if has_keys { "keep" } else { &args.blank };
    let mut url = "stdio://".parse::<StreamUrl>()?.with_option("blank", blank);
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

    let convert = |message: &Message| -> Result<Record> {
        let (mut record, line) = (Record::from(message), message.payload().unwrap_or_default());
        if let Some(field) = &args.key_field {
            record = record.with_key(key_in(line, field)?);
        } else if let Some(separator) = &args.key_separator {
            let (key, payload) = split_off_key(line, separator)?;
            record = record.with_key(key).with_payload(payload);
        }
        Ok(args
            .headers
            .iter()
            .fold(record, |record, (name, value)| record.with_header(name, value)))
    };
    let shutdown = Shutdown::when_writing_to(&args.url)?;
    let sent: Result<()> = async {
        let mut line_number = 0_u64;
        while let Some(batch) =
            shutdown.next_batch(&mut lines, BATCH, &mut Losses::default()).await?
        {
            for message in &batch {
                line_number += 1;
                // Where lines have keys, one of spaces is as blank as an empty one.
                if has_keys && message.payload().is_some_and(|line| line.trim_ascii().is_empty()) {
                    continue;
                }
                let numbered = |error| BadLine::error(line_number, error);
                producer.send(convert(message).map_err(numbered)?).await?;
            }
            // A failure should end the command now, not when stdin does.
            producer.flush().await?;
        }
        Ok(())
    }
    .await;
    producer.close().await.and(sent)
}
