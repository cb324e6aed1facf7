use sea_streamer::{Consumer, Result, SeaStreamer, Streamer, stdio::Format};
use tokio::io::AsyncWriteExt;

use crate::{
    args::Consume,
    shutdown::{Losses, Shutdown},
    terminal::stdout_failed,
};

pub(crate) const BATCH: usize = 4096;

pub(crate) async fn run(args: Consume, format: Format) -> Result<()> {
    let streamer = SeaStreamer::connect(&args.url).await?;
    // Before joining, or a signal could end a member that never leaves its group.
    let shutdown = Shutdown::on_signal()?;
    shutdown.watch_stdout();
    let mut consumer = streamer.url_consumer(args.reading.options()).await?;

    let mut losses = Losses::default();
    let count = args.count.unwrap_or(usize::MAX);
    let printed = print(&mut consumer, count, format, &shutdown, &mut losses).await;
    let closed = consumer.close().await;
    closed.and(losses.check()).and(printed)
}

async fn print(
    consumer: &mut Consumer,
    mut left: usize,
    format: Format,
    shutdown: &Shutdown,
    losses: &mut Losses,
) -> Result<()> {
    let (mut stdout, mut lines) = (tokio::io::stdout(), Vec::new());
    while left > 0
        && let Some(batch) = shutdown.next_batch(consumer, left.min(BATCH), losses).await?
    {
        lines.clear();
        format.write_lines(&batch, &mut lines);
        stdout.write_all(&lines).await.map_err(stdout_failed)?;
        stdout.flush().await.map_err(stdout_failed)?;
        consumer.ack_all(&batch);
        left -= batch.len();
    }
    Ok(())
}
