use sea_streamer::{Guarantee, Processor, Result};

use crate::{
    args::{Relay, Reset},
    shutdown::Shutdown,
};

pub(crate) async fn run(args: Relay) -> Result<()> {
    let guarantee = if args.exactly_once { Guarantee::ExactlyOnce } else { Guarantee::AtLeastOnce };
    let relay = Processor::new()
        .shutdown_on(Shutdown::when_writing_to(&args.target)?.0)
        .input(args.source)
        .output(args.target)
        .input_options(args.reading.options())
        .guarantee(guarantee);
    let copied = relay.run(async |message, out| {
        out.send(message);
        Ok(())
    });
    copied.await.map(drop)
}

pub(crate) async fn reset(args: Reset) -> Result<()> {
    args.consent.ask("delete the application's checkpoints and move its group")?;
    let application = Processor::new().input(args.source).output(args.target);
    args.group.into_iter().fold(application, Processor::group).reset(args.to).await
}
