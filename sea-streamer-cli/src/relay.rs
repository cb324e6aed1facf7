use std::collections::BTreeSet;

use sea_streamer::{
    Error, ErrorKind, Guarantee, OnFailure, Processor, Result, SeaStreamer, StreamName, StreamUrl,
    Streamer, backend::Address,
};

use crate::{
    args::{Relay, Reset},
    progress,
    shutdown::{Shutdown, is_stdio},
};

pub(crate) async fn run(args: Relay) -> Result<()> {
    let guarantee = if args.exactly_once { Guarantee::ExactlyOnce } else { Guarantee::AtLeastOnce };
    let options = args.reading.options();
    let is_by_name = pairs_by_name(&args.source, &args.target).await?;
    if progress::is_wanted(is_stdio(&args.target)?) && !is_stdio(&args.source)? {
        progress::follow_reading(&SeaStreamer::connect(&args.source).await?, &options, None).await;
    }
    let on_failure = match (args.dead_letter, args.on_failure.as_deref()) {
        (Some(url), _) => OnFailure::DeadLetter(url),
        (None, Some("skip")) => OnFailure::Skip,
        (None, _) => OnFailure::Stop,
    };
    let relay = Processor::new()
        .on_failure(on_failure)
        .shutdown_on(Shutdown::when_writing_to(&args.target)?.0)
        .input(args.source)
        .output(args.target)
        .input_options(options)
        .guarantee(guarantee);
    let copied = relay.run(async |message, out| {
        if is_by_name {
            out.send_to(message.stream(), message);
        } else {
            out.send(message);
        }
        progress::advance(1);
        Ok(())
    });
    copied.await.map(drop)
}

/// Whether each stream goes to the target's of the same name. Otherwise the target has one, which takes all.
async fn pairs_by_name(source: &str, target: &str) -> Result<bool> {
    // Only a backend knows which part of a path names streams, but most URLs need no connection to tell.
    if !target.parse::<StreamUrl>()?.segments().iter().any(|segment| segment.contains(',')) {
        return Ok(false);
    }
    let written = streams_of(target).await?;
    if written.len() <= 1 {
        return Ok(false);
    }
    let read = streams_of(source).await?;
    if read == written {
        return Ok(true);
    }
    let [read, written] = [read, written].map(Vec::from_iter);
    let message = format!(
        "FROM names {read:?} and TO names {written:?}, so it is not clear what goes where; name the \
         same streams in both to copy each to its namesake, or one in TO to merge them, or run a \
         relay for each pair"
    );
    Err(Error::new(ErrorKind::Config, message))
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
    Ok(SeaStreamer::connect(url).await?.url_streams()?.into_iter().collect())
}

pub(crate) async fn reset(args: Reset) -> Result<()> {
    args.consent.ask("delete the application's checkpoints and move its group")?;
    let application = Processor::new().input(args.source).output(args.target);
    args.group.into_iter().fold(application, Processor::group).reset(args.to).await
}
