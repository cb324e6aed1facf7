use std::collections::BTreeSet;

use sea_streamer::{
    Failure, Guarantee, Message, OnFailure, Processor, Record, Registry, Result, SeaStreamer,
    StreamName, StreamUrl, Streamer, backend::Address,
};

use crate::{
    args::{Relay, Reset},
    mirror::{self, Mirror},
    progress,
    shutdown::{Shutdown, is_stdio},
    wrong,
};

pub(crate) async fn run(args: Relay) -> Result<()> {
    let guarantee = if args.exactly_once { Guarantee::ExactlyOnce } else { Guarantee::AtLeastOnce };
    let options = args.reading.options();
    let is_by_name = pairs_by_name(&args.source, &args.target).await?;
    if is_table_into_itself(&args.source.parse()?, &args.target.parse()?) {
        return Err(wrong(
            "TO is the table that FROM captures, so its rows would go round for ever",
        ));
    }
    let (mut mirror, mut registry) = (None, Registry::default());
    if args.mirror {
        mirror = Some(Mirror::open(&args.source, &args.target, &options).await?);
        registry = mirror::keeping_originals(&args.source.parse()?, &args.target.parse()?);
    } else if may_be_a_server(&args.target.parse()?) && streams_of(&args.target).await?.is_empty() {
        return Err(wrong("TO names no stream; add one, or keep each stream's name with --mirror"));
    }
    if progress::is_wanted(is_stdio(&args.target)?) && !is_stdio(&args.source)? {
        progress::follow_reading(&SeaStreamer::connect(&args.source).await?, &options, None).await;
    }
    let on_failure = match (args.dead_letter, args.on_failure.as_deref()) {
        (Some(url), _) => OnFailure::DeadLetter(url),
        (None, Some("skip")) => OnFailure::Skip,
        (None, _) => OnFailure::Stop,
    };
    let relay = Processor::new()
        .registry(registry)
        .on_failure(on_failure)
        .shutdown_on(Shutdown::when_writing_to(&args.target)?.0)
        .input(args.source)
        .output(args.target)
        .input_options(options)
        .guarantee(guarantee);
    let copied = relay.run(async |message, out| {
        let record = if args.restamp { undated(message) } else { message.into() };
        match &mirror {
            Some(mirror) => {
                let record = mirror::with_original(record, message, !args.restamp)
                    .with_shard(message.shard());
                // No message is to blame if its copy cannot be made.
                out.send_to_stream(mirror.place(message).await.map_err(Failure::outage)?, record);
            }
            None if is_by_name => out.send_to(message.stream(), record),
            None => out.send(record),
        }
        progress::advance(1);
        Ok(())
    });
    copied.await.map(drop)
}

fn is_table_into_itself(source: &StreamUrl, target: &StreamUrl) -> bool {
    source.scheme().ends_with("+cdc")
        && target.scheme().ends_with("+table")
        && !source.hosts().is_empty()
        && (source.hosts(), source.segments()) == (target.hosts(), target.segments())
}

/// Only a backend knows which part of a path names streams, but most URLs need no connection to tell.
fn may_be_a_server(url: &StreamUrl) -> bool {
    url.segments().last().is_none_or(|last| last.contains('.') || last.parse::<u32>().is_ok())
}

fn undated(message: &Message) -> Record {
    let record = message.payload().map_or_else(Record::tombstone, Record::new);
    message
        .key()
        .into_iter()
        .fold(record, Record::with_key)
        .with_headers(message.headers().to_vec())
}

/// Whether each stream goes to the target's of the same name. Otherwise the target has one, which takes all.
async fn pairs_by_name(source: &str, target: &str) -> Result<bool> {
    if !target.parse::<StreamUrl>()?.segments().iter().any(|segment| segment.contains(',')) {
        return Ok(false);
    }
    let written = streams_of(target).await?;
    if written.len() <= 1 {
        return Ok(false);
    }
    let read = streams_of(source).await?;
    if source.parse::<StreamUrl>()?.scheme().starts_with("mqtt")
        && read.iter().any(|it| it.contains(['+', '#']))
    {
        return Err(wrong(
            "a filter's messages have topics of their own; name one stream in TO, or run a relay for each filter",
        ));
    } else if read == written {
        return Ok(true);
    }
    let [read, written] = [read, written].map(Vec::from_iter);
    let message = format!(
        "FROM names {read:?} and TO names {written:?}, so it is not clear what goes where; name the \
         same streams in both to copy each to its namesake, or one in TO to merge them, or run a \
         relay for each pair"
    );
    Err(wrong(message))
}

async fn streams_of(url: &str) -> Result<BTreeSet<StreamName>> {
    // Connecting would open its file=, and a named pipe can be opened only once.
    if is_stdio(url)? {
        return Ok(Address::new(url.parse()?, 0, &[], |_| true)?
            .streams()
            .iter()
            .cloned()
            .collect());
    }
    Ok(SeaStreamer::connect(url).await?.backend().address().streams().iter().cloned().collect())
}

pub(crate) async fn reset(args: Reset) -> Result<()> {
    args.consent.ask("delete the application's checkpoints and move its group")?;
    let application = Processor::new().input(args.source).output(args.target);
    args.group.into_iter().fold(application, Processor::group).reset(args.to).await
}
