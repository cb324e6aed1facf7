//! Fills a feed, and keeps it told of how much is left to read.

use std::{sync::Arc, time::Duration};

use futures::future::{BoxFuture, try_join_all};
use sea_streamer_types::{
    BadLine, Consumer, ConsumerOptions, ErrorKind, Position, ProducerOptions, Result, ShardId,
    Status, Streamer, Timestamp, Until,
    backend::{Cursor, Fetched, Reader, Want},
    internal::{
        Buffer, HealthReporter, Limits, Step, mute_ack_advice, place_of, read_ahead, retry_for,
    },
    telemetry::{Level, Traffic},
    traits::Consumer as _,
};
use tokio::time::timeout;

use super::{
    Run,
    feed::Feed,
    layout::{Origin, OriginKind},
};
use crate::{checkpoint::RESET_ADVICE, topology::envelope::Envelope, wrong};

/// Leaving a shard out costs Kafka what it had fetched, so a full feed is first given time to drain.
const WAIT_FOR_ROOM: Duration = Duration::from_millis(400);
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// A look costs in proportion to the shards, so with many it comes less often.
const LOOK_EVERY_PER_SHARD: Duration = Duration::from_millis(3);
/// Without timers, only the lag and the health go by it while nothing arrives.
const QUIET_LOOK_EVERY_PER_SHARD: Duration = Duration::from_millis(10);
const LONGEST_LOOK: Duration = Duration::from_secs(5);
const LOOKS_PER_SHARD_COUNT: u32 = 4;
/// Stdin or a queue counts as caught up when it has been silent for this long.
const QUIET: Duration = Duration::from_millis(500);
const BRIEFLY_QUIET: Duration = Duration::from_millis(5);

pub(super) fn start_of_pipe() -> Cursor {
    Cursor::new(0.into(), None)
}

/// Returns the work, which goes on until it is dropped or fails.
pub(super) async fn open(
    run: Arc<Run>,
    origin: Origin,
    feed: Arc<Feed>,
) -> Result<BoxFuture<'static, Result<()>>> {
    if origin.is_pipe() {
        let streams: Vec<_> =
            origin.subscription.streams.iter().map(|stream| stream.as_str()).collect();
        let options = match origin.kind {
            OriginKind::Queue => origin.subscription.options(),
            _ => {
                let options = ConsumerOptions::new().from(origin.subscription.from);
                origin.subscription.until.into_iter().fold(options, ConsumerOptions::until)
            }
        };
        let Limits { max_unacked, commit_interval, close_timeout, .. } =
            Limits::of(&origin.subscription);
        let options = options.max_unacked(max_unacked).commit_interval(commit_interval);
        // The feed does the reading ahead.
        let options = options.close_timeout(close_timeout).prefetch(1 << 20);
        let consumer = Arc::new(origin.streamer.consumer(&streams, options).await?);
        mute_ack_advice(&consumer);
        if origin.kind == OriginKind::Queue {
            _ = feed.queue.set(consumer.clone());
        }
        return Ok(Box::pin(async move { read_pipe(&run, &consumer, &feed, origin.kind).await }));
    }
    let (backend, shards) = (
        origin.streamer.backend(),
        ShardId::all(&origin.stream, origin.shards).collect::<Vec<_>>(),
    );
    backend.shard_counts(std::slice::from_ref(&origin.stream), Some(origin.shards)).await?;
    // A capture takes its snapshot here, which has to lie before the end.
    let reader = backend.reader(&origin.subscription).await?;
    match origin.subscription.until {
        Some(Until::Time(time)) => {
            feed.finish_at(backend.locate(&shards, Position::Time(time)).await?)
        }
        Some(Until::Sequence(end)) => {
            feed.finish_at(backend.locate(&shards, Position::Sequence(end)).await?)
        }
        Some(_) => feed.finish_at(backend.locate(&shards, Position::Latest).await?),
        None => {}
    }
    Ok(Box::pin(async move {
        tokio::try_join!(
            read_log(&run, &origin, reader, &feed),
            watch_ends(&run, &origin, &feed),
            end_repartition(&run, &origin, &feed)
        )
        .map(drop)
    }))
}

struct Filler<'a> {
    feed: &'a Feed,
    traffic: Traffic,
    is_over_budget: bool,
}

impl Buffer for Filler<'_> {
    type Id = u64;

    async fn wants(&mut self) -> Result<(Vec<u64>, Vec<Want>)> {
        if !self.is_over_budget {
            _ = timeout(WAIT_FOR_ROOM, room(self.feed)).await;
        }
        let mut state = self.feed.state.lock();
        self.is_over_budget = state.is_full();
        Ok(state.wants())
    }

    async fn accept(&mut self, ids: &[u64], _: &[Want], read: Vec<Fetched>) -> Result<()> {
        for fetched in read {
            if let Fetched::Messages(_, messages) = &fetched {
                self.traffic
                    .count(messages.iter().map(|message| (message.stream(), message.size())));
            }
            if let Some(&id) = ids.get(place_of(&fetched)) {
                self.feed.state.lock().accept(id, fetched);
            }
        }
        Ok(())
    }
}

async fn read_log(run: &Run, origin: &Origin, reader: Box<dyn Reader>, feed: &Feed) -> Result<()> {
    let traffic = Traffic::received(&origin.streamer.server(), run.application.label());
    let filler = Filler { feed, traffic, is_over_budget: false };
    Err(read_ahead(reader, filler, &feed.steering, &run.application.health).await)
}

async fn room(feed: &Feed) {
    while feed.state.lock().is_full() {
        feed.steering.demand.notified().await;
    }
}

async fn watch_ends(run: &Run, origin: &Origin, feed: &Feed) -> Result<()> {
    let reporter = HealthReporter::helper(&run.application.health);
    let backend = origin.streamer.backend();
    let mut is_quiet = false;
    for look in 1_u32.. {
        let per_shard = if is_quiet { QUIET_LOOK_EVERY_PER_SHARD } else { LOOK_EVERY_PER_SHARD };
        let pause = LOOK_EVERY.max(per_shard * feed.state.lock().queues.len() as u32);
        _ = timeout(pause, feed.ends_needed.notified()).await;
        let (ids, shards): (Vec<_>, Vec<_>) =
            feed.state.lock().queues.iter().map(|(id, queue)| (*id, queue.shard.clone())).unzip();
        if shards.is_empty() {
            continue;
        }
        reporter.waiting_since(Some(tokio::time::Instant::now()));
        if look % LOOKS_PER_SHARD_COUNT == 0
            && !run.precedes_split
            && let Ok([Some(count)]) = backend
                .shard_counts(std::slice::from_ref(&origin.stream), Some(origin.shards))
                .await
                .as_deref()
            && *count != origin.shards
        {
            if *count > origin.shards && run.layout.can_redo() {
                run.outdate();
                return Ok(());
            }
            let remedy =
                if *count > origin.shards { "start the application again" } else { RESET_ADVICE };
            let message = format!(
                "the stream now has {count} shards in place of {}, which moves its keys; {remedy}",
                origin.shards
            );
            return Err(wrong(message).with_stream(&origin.stream));
        }
        // What has arrived for a repartitioning includes what its senders have yet to pass on.
        let now = Some(Timestamp::now().as_millis());
        let moment = match origin.kind {
            OriginKind::Repartition { from, .. } => now.min(run.stages[from].done_until()),
            _ => now,
        };
        // A shard that cannot be reached may have a backlog, so it must not turn idle. The reader says why.
        let ends = timeout(LONGEST_LOOK, backend.locate(&shards, Position::Latest)).await;
        reporter.waiting_since(None);
        reporter.set(match &ends {
            Ok(Ok(_)) => Status::Ready,
            Ok(Err(error)) => Status::Degraded(error.clone()),
            Err(_) => Status::Degraded(
                backend.address().error(ErrorKind::Unavailable, "the server does not answer"),
            ),
        });
        let mut ends = ends.ok().and_then(Result::ok).into_iter().flatten();
        let mut state = feed.state.lock();
        is_quiet = run.program.timed.is_empty();
        for id in ids {
            let end = ends.next();
            let Some(queue) = state.queues.get_mut(&id) else { continue };
            if let Some(unread) = end.and_then(|end| queue.fetched.distance_to(end)) {
                let lag = unread + queue.waiting();
                let level = || {
                    Level::of_lag(backend.address().server(), &queue.shard, run.application.label())
                };
                queue.lag.get_or_insert_with(level).set(lag);
            }
            if let Some((end, moment)) = end.zip(moment) {
                queue.progress.see_end(end, moment);
            }
            is_quiet &= end.is_some() && queue.end == end;
            if queue.end == end {
                continue;
            }
            queue.end = end;
            queue.wake.notify_one();
            // The read that is under way may be waiting for a message where there is only a gap.
            if !queue.is_read_to_an_end && end.is_some_and(|end| queue.fetched.next < end.next) {
                feed.steering.steer();
            }
        }
    }
    Ok(())
}

/// When the stage that writes a repartitioning is done, a last message in each shard marks where reading
/// finishes. The shard's end would not do: a dead instance's open transaction can hold that back.
async fn end_repartition(run: &Run, origin: &Origin, feed: &Feed) -> Result<()> {
    let OriginKind::Repartition { from, .. } = origin.kind else { return Ok(()) };
    let (done, sources) = (&run.stages[from].done, &run.connections.sources);
    // A producer can take half a second to be ready, which a finite run would wait for at each stage.
    if sources.iter().all(|source| source.subscription.until.is_none()) {
        done.cancelled().await;
    }
    let producer = retry_for("ending a repartitioning", Duration::MAX, || {
        origin.streamer.producer(&origin.stream, ProducerOptions::new())
    })
    .await?;
    done.cancelled().await;
    let mark_end = async |shard| loop {
        if let Some(sequence) = producer.send(Envelope::End.record(shard)?).await?.await?.sequence()
        {
            return Result::Ok(Cursor::new(sequence.successor(), None));
        }
    };
    feed.finish_at(try_join_all((0..origin.shards).map(mark_end)).await?);
    Ok(())
}

async fn read_pipe(run: &Run, consumer: &Consumer, feed: &Feed, kind: OriginKind) -> Result<()> {
    // With no other input to be merged with, nothing is gained by waiting to commit and acknowledge.
    let is_alone = run.stages.iter().all(|stage| stage.feeds.len() == 1);
    let quiet = if kind == OriginKind::Queue && is_alone { BRIEFLY_QUIET } else { QUIET };
    let (mut is_stopped, mut is_quiet) = (false, false);
    loop {
        while feed.state.lock().queues.is_empty() {
            feed.steering.demand.notified().await;
        }
        room(feed).await;
        let (item, end) = tokio::select! {
            biased;
            () = run.stop.cancelled(), if !is_stopped => {
                consumer.stop();
                is_stopped = true;
                continue;
            }
            batch = consumer.receive(2000) => match batch {
                Ok(Some(messages)) => (Some(Ok(Step::Messages(messages))), None),
                Ok(None) => break,
                Err(error) if error.kind() == ErrorKind::DataLoss => {
                    run.report_loss(error);
                    continue;
                }
                // What came before is finished as at a shutdown.
                Err(error) if kind == OriginKind::Queue && error.cause_as::<BadLine>().is_none() => {
                    run.fail(error);
                    break;
                }
                Err(error) => (Some(Err(error)), None),
            },
            () = tokio::time::sleep(quiet), if kind != OriginKind::File && !is_quiet => (None, Some(start_of_pipe())),
        };
        is_quiet = end.is_some();
        let mut state = feed.state.lock();
        if let Some((&id, queue)) = state.queues.iter_mut().next() {
            if std::mem::replace(&mut queue.end, end) != end {
                queue.wake.notify_one();
            }
            item.into_iter().for_each(|item| state.push(id, item));
        }
    }
    feed.finish_at(vec![start_of_pipe()]);
    Ok(())
}
