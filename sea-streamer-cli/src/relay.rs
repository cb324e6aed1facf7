use sea_streamer::{Consumer, Message, Producer, Record, Result, SeaStreamer, StreamUrl, Streamer};

use crate::{
    args::Relay,
    consume::BATCH,
    shutdown::{Losses, Shutdown},
};

pub(crate) async fn run(args: Relay) -> Result<()> {
    let producer = sea_streamer::producer(&args.target).await?;
    let source = SeaStreamer::connect(&args.source).await?;
    let consumer = source.url_consumer(args.reading.options()).await?;
    copy(consumer, producer, &args.target, |message| Ok(message.into())).await
}

/// Acknowledges only what `producer`, whose URL is `target`, has flushed.
pub(crate) async fn copy(
    mut consumer: Consumer,
    producer: Producer,
    target: &str,
    mut convert: impl FnMut(&Message) -> Result<Record>,
) -> Result<()> {
    let shutdown = Shutdown::on_signal()?;
    if target.parse::<StreamUrl>()?.scheme() == "stdio" {
        shutdown.watch_stdout();
    }
    let mut losses = Losses::default();
    let copied = async {
        while let Some(batch) = shutdown.next_batch(&mut consumer, BATCH, &mut losses).await? {
            for message in &batch {
                producer.send(convert(message)?).await?;
            }
            producer.flush().await?;
            consumer.ack_all(&batch);
        }
        Ok(())
    };
    let copied: Result<()> = copied.await;
    let (flushed, closed) = (producer.close().await, consumer.close().await);
    closed.and(losses.check()).and(flushed).and(copied)
}
