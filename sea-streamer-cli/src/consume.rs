use std::io::IsTerminal;

use sea_streamer::{
    Capability, Consumer, Mode, Position, Result, SeaStreamer, Streamer,
    backend::Subscription,
    stdio::{Format, escape_for_terminal},
};
use tokio::io::AsyncWriteExt;

use crate::{
    args::Consume,
    last, progress,
    schemas::Schemas,
    shutdown::{Losses, Shutdown},
    terminal::{hint, stdout_failed},
    wrong,
};

pub(crate) const BATCH: usize = 4096;

pub(crate) async fn run(args: Consume, format: Format) -> Result<()> {
    let streamer = SeaStreamer::connect(&args.url).await?;
    let schemas = Schemas::open(&args.registry, &Default::default()).await?;
    // Before joining, or a signal could end a member that never leaves its group.
    let shutdown = Shutdown::on_signal()?;
    shutdown.watch_stdout();
    let options = args.reading.options();
    let subscription = Subscription::of(&*streamer.backend(), options.clone())?;
    let can_replay = streamer.capabilities().has(Capability::Replay);
    if args.last.is_some() && (!can_replay || subscription.mode != Mode::RealTime) {
        return Err(wrong("--last needs a server that keeps its messages, and no group"));
    }
    if progress::is_wanted(true) && args.last.is_none() {
        progress::follow_reading(&streamer, &options, args.count).await;
    }
    let mut consumer = streamer.url_consumer(options).await?;
    let Subscription { mode, from, until, .. } = subscription;
    if let Some(count) = args.last {
        let backend = streamer.backend();
        let starts = shutdown.0.run_until_cancelled(last::starts(&*backend, &subscription, count));
        let Some(starts) = starts.await else { return Ok(()) };
        for (shard, start) in starts? {
            consumer.seek_shard(&shard, Position::Sequence(start)).await?;
        }
    } else if (mode, from, until) == (Mode::RealTime, Position::Latest, None) && can_replay {
        hint("Waiting for new messages; add --from earliest for old ones too. Ctrl-C stops.");
    }

    let mut losses = Losses::default();
    let count = args.count.unwrap_or(usize::MAX);
    let printed =
        print(&mut consumer, count, format, schemas.as_ref(), &shutdown, &mut losses).await;
    let closed = consumer.close().await;
    closed.and(losses.check()).and(printed)
}

async fn print(
    consumer: &mut Consumer,
    mut left: usize,
    format: Format,
    schemas: Option<&Schemas>,
    shutdown: &Shutdown,
    losses: &mut Losses,
) -> Result<()> {
    let (mut stdout, mut lines) = (tokio::io::stdout(), Vec::new());
    let is_terminal = std::io::stdout().is_terminal();
    while left > 0
        && let Some(mut batch) = shutdown.next_batch(consumer, left.min(BATCH), losses).await?
    {
        lines.clear();
        let mut failure = None;
        match schemas {
            None => format.write_lines(&batch, &mut lines),
            Some(schemas) => {
                let mut plain = Vec::new();
                while failure.is_none() && plain.len() < batch.len() {
                    failure = schemas
                        .decode(&batch[plain.len()], shutdown)
                        .await
                        .map(|it| plain.push(it))
                        .err();
                }
                batch.truncate(plain.len());
                format.write_lines(&plain, &mut lines);
            }
        }
        if is_terminal {
            lines = escape_for_terminal(&lines);
        }
        stdout.write_all(&lines).await.map_err(stdout_failed)?;
        stdout.flush().await.map_err(stdout_failed)?;
        consumer.ack_all(&batch);
        left -= batch.len();
        progress::advance(batch.len());
        failure.map_or(Ok(()), Err)?;
    }
    Ok(())
}
