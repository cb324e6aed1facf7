//! What an operator does about bad messages.

use sea_streamer::{Error, ErrorKind, Processor, Redriven, Result, SeaStreamer, ShardId, Streamer};

use crate::{
    args::{Redrive, Skip},
    terminal::print,
};

pub(crate) async fn skip(args: Skip) -> Result<()> {
    let shard = ShardId::new(SeaStreamer::connect(&args.source).await?.url_stream()?, args.shard);
    args.consent
        .ask(&format!("have the application leave out message {} of {shard}", args.sequence))?;
    let application = Processor::new().input(args.source).output(args.target);
    args.group.into_iter().fold(application, Processor::group).skip(shard, args.sequence).await
}

pub(crate) async fn redrive(args: Redrive) -> Result<()> {
    let (letters, server) =
        (SeaStreamer::connect(&args.letters).await?, SeaStreamer::connect(&args.server).await?);
    let Redriven { sent, elsewhere, unfit, .. } = sea_streamer::redrive(&letters, &server).await?;
    print(format!("{sent} sent back"))?;
    if elsewhere > 0 {
        tracing::warn!(
            "{elsewhere} came from another server than {}, and are left for that",
            server.server()
        );
    }
    if unfit > 0 {
        return Err(Error::new(ErrorKind::InvalidData, format!("{unfit} could not be sent back")));
    }
    Ok(())
}
