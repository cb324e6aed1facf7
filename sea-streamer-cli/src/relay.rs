use sea_streamer::{Guarantee, Processor, Result, SeaStreamer};

use crate::{
    args::{Relay, Reset},
    progress,
    shutdown::{Shutdown, is_stdio},
};

pub(crate) async fn run(args: Relay) -> Result<()> {
    let guarantee = if args.exactly_once { Guarantee::ExactlyOnce } else { Guarantee::AtLeastOnce };
    let options = args.reading.options();
    if progress::is_wanted(is_stdio(&args.target)?) && !is_stdio(&args.source)? {
        progress::follow_reading(&SeaStreamer::connect(&args.source).await?, &options, None).await;
    }
    let relay = Processor::new()
        .shutdown_on(Shutdown::when_writing_to(&args.target)?.0)
        .input(args.source)
        .output(args.target)
        .input_options(options)
        .guarantee(guarantee);
    let copied = relay.run(async |message, out| {
        out.send(message);
        progress::advance(1);
        Ok(())
    });
    copied.await.map(drop)
}

pub(crate) async fn reset(args: Reset) -> Result<()> {
    args.consent.ask("delete the application's checkpoints and move its group")?;
    let application = Processor::new().input(args.source).output(args.target);
    args.group.into_iter().fold(application, Processor::group).reset(args.to).await
}
