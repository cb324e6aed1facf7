//! Reads one table from one place on: what is left of the snapshot, and then the changes.

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use pgwire_replication::{Lsn, ReplicationClient, ReplicationEvent};
use sea_streamer_types::{
    Error, ErrorKind, Message, Result, Sequence, ShardId,
    backend::{Backend, Cursor},
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    BEGINNING, Captures,
    changes::{Changes, Layout},
    pgoutput::{self, Change},
    progress::Progress,
    record::{Capture, CaptureName},
    replication,
    setup::{self, Setup},
};
use crate::{connection::Columns, failure, streams::READ_BYTES};

/// A dropped table sends nothing, and a server that shuts down waits for us, so both are looked for.
const CHECK_EVERY: Duration = Duration::from_secs(1);
/// Each move of the position is itself written to the WAL, so on a quiet table they are spaced.
const SKIP_EVERY: Duration = Duration::from_millis(100);
const BATCH_MESSAGES: usize = 2000;

pub(super) enum Item {
    Messages(Vec<Message>),
    Skipped(Cursor),
    /// Nothing follows it.
    Lost(Cursor, Error),
}

type Sender = mpsc::Sender<Result<Item>>;

pub(super) async fn run(
    captures: &Captures,
    name: &CaptureName,
    from: Sequence,
    sender: &Sender,
) -> Result<()> {
    let database = &captures.database;
    let capture = Capture::load(&*database.pooled().await?, name).await?;
    let Some(capture) = capture.filter(|capture| capture.check(from).is_ok()) else {
        return recover(captures, name, from, sender).await;
    };
    let from = from.max(capture.first_row());
    let progress = Arc::new(Progress::new(&capture, from));
    captures.running.lock().insert(name.slot.clone(), Arc::downgrade(&progress));
    let mut output =
        Output { sender, progress: &progress, next: from, messages: Vec::new(), bytes: 0 };
    if capture.has_snapshot && from < capture.quiet_from && from.parts().0 < capture.start {
        read_snapshot(captures, name, &capture, &mut output).await?;
    }

    let connection = database.pooled().await?;
    setup::evict(&connection, name).await?;
    let (host, start) = (connection.host, output.next.parts().0.max(capture.start));
    drop(connection);
    let confirmed = capture.confirmed.max(capture.slot.unwrap_or(0));
    let mut client = replication::connect(database, host, name, (start, confirmed)).await?;
    let starting = timeout(database.target.options.response_timeout, async {
        client.start().await?;
        client.wait_started().await
    });
    starting
        .await
        .map_err(failure::broken)?
        .map_err(|error| replication::failure(database, error))?;
    // Only now can nobody else move the slot.
    check_again(captures, name, &capture, Some(output.next)).await?;
    let watching = async {
        loop {
            sleep(CHECK_EVERY).await;
            check_again(captures, name, &capture, None).await?;
        }
    };
    let changes = Changes::new(database, name, &capture.key_columns);
    tokio::select! {
        ended = follow(captures, client, changes, &mut output) => ended,
        ended = watching => ended,
    }
}

/// Fails in a way that has the reader start again, which then deals with it.
async fn check_again(
    captures: &Captures,
    name: &CaptureName,
    known: &Capture,
    from: Option<Sequence>,
) -> Result<()> {
    let capture = Capture::load(&*captures.database.pooled().await?, name).await?;
    let capture =
        capture.filter(|capture| capture.start == known.start).ok_or("it has been set up again");
    let checked =
        capture.and_then(|capture| from.map_or(capture.slot.map(drop), |from| capture.check(from)));
    checked.map_err(|why| {
        captures
            .address()
            .error(ErrorKind::Unavailable, format!("the capture was interrupted: {why}"))
    })
}

/// Reports that there is no going on from `from`, and where there is.
///
/// The reader may be a member that was frozen while another went on, so a capture that still serves the
/// group's own position is left as it is.
async fn recover(
    captures: &Captures,
    name: &CaptureName,
    from: Sequence,
    sender: &Sender,
) -> Result<()> {
    let setup = Setup::begin(&captures.database, name).await?;
    let (capture, stored) = (
        Capture::load(&setup.connection, name).await?,
        setup::stored_position(captures, name).await?,
    );
    let Err(why) =
        capture.as_ref().map_or(Err("the capture has been removed"), |it| it.check(from))
    else {
        return Err(captures
            .address()
            .error(ErrorKind::Unavailable, "the capture was being set up"));
    };
    let resumed = capture.map(|it| (stored.max(it.first_row()), it));
    let (to, capture) = match resumed.filter(|(to, it)| *to > from && it.check(*to).is_ok()) {
        Some(resumed) => resumed,
        None => {
            setup.create().await?;
            let capture = Capture::load(&setup.connection, name).await?;
            let capture = capture.ok_or_else(|| failure::broken("the capture has been removed"))?;
            (capture.first_row(), capture)
        }
    };
    let way_on = match to == capture.first_row() {
        true => "a new snapshot follows, so a copy lacks only the deletions meanwhile",
        false => {
            "reading goes on at the group's position; for a new snapshot, reset the group to earliest"
        }
    };
    let to = Cursor::new(to, None).in_stream(&captures.stream_identity(&name.table).await?);
    let item = if from == BEGINNING && to.next == capture.first_row() {
        Item::Skipped(to)
    } else {
        let message = format!("changes are lost, because {why}; {way_on}");
        Item::Lost(
            to,
            captures.address().error(ErrorKind::DataLoss, message).with_stream(&name.table),
        )
    };
    _ = sender.send(Ok(item)).await;
    Ok(())
}

/// Gathers messages into batches.
pub(super) struct Output<'a> {
    sender: &'a Sender,
    progress: &'a Progress,
    /// After all that has been passed on or gathered.
    next: Sequence,
    messages: Vec<Message>,
    bytes: usize,
}

impl Output<'_> {
    /// A transaction is always sent whole, so its start may have been read before.
    pub(super) fn push(&mut self, message: Message) {
        if message.sequence() >= self.next {
            (self.next, self.bytes) = (message.sequence().successor(), self.bytes + message.size());
            self.messages.push(message);
        }
    }

    fn is_full(&self) -> bool {
        self.messages.len() >= BATCH_MESSAGES || self.bytes as i64 >= READ_BYTES
    }

    async fn flush(&mut self) {
        if !self.messages.is_empty() {
            {
                let mut delivered = self.progress.delivered.lock();
                self.messages.iter().for_each(|message| delivered.message(message.sequence()));
            }
            self.bytes = 0;
            _ = self.sender.send(Ok(Item::Messages(std::mem::take(&mut self.messages)))).await;
        }
    }

    async fn skip_to(&mut self, next: Sequence) {
        self.flush().await;
        self.next = next;
        self.progress.delivered.lock().skip_to(next);
        _ = self.sender.send(Ok(Item::Skipped(Cursor::new(next, None)))).await;
    }
}

async fn read_snapshot(
    captures: &Captures,
    name: &CaptureName,
    capture: &Capture,
    output: &mut Output<'_>,
) -> Result<()> {
    let database = &captures.database;
    let layout = Layout::new(database, &capture.snapshot_columns, &capture.key_columns).await?;
    let (shard, template) = (
        ShardId::new(&name.table, 0),
        Changes::template("snapshot", &name.table, capture.snapshot_time),
    );
    // The check on `start` keeps a snapshot that has replaced this one from being read in its place.
    let sql = format!(
        "SELECT number, row FROM (
             SELECT *, sum(octet_length(row)) OVER (ORDER BY number) - octet_length(row) AS before FROM {}
             WHERE number >= $1 AND number < $1 + {BATCH_MESSAGES}) page
         WHERE before < $2 AND EXISTS (SELECT FROM sea_streamer.captures WHERE slot = $3 AND start = $4) ORDER BY number",
        name.snapshot()
    );
    while output.next < capture.quiet_from {
        let (position, number) = output.next.parts();
        let rows = database
            .query(&sql, &[&(number as i64), &READ_BYTES, &name.slot, &(capture.start as i64)])
            .await;
        // Another member has passed the snapshot, and dropped it.
        let rows = rows.map_err(|error| {
            if error.kind() == ErrorKind::NotFound { error.with_retryable(true) } else { error }
        })?;
        if rows.first().map(|row| row.at::<i64>(0)).transpose()? != Some(number as i64) {
            return Err(failure::broken("the snapshot has been replaced"));
        }
        for row in &rows {
            let sequence = Sequence::pair(position, row.at::<i64>(0)?.unsigned_abs());
            let record = layout.snapshot_record(&template, row.at(1)?)?;
            output.push(Message::new(shard.clone(), sequence, capture.snapshot_time, record));
        }
        output.flush().await;
    }
    Ok(())
}

async fn follow(
    captures: &Captures,
    mut client: ReplicationClient,
    mut changes: Changes<'_>,
    output: &mut Output<'_>,
) -> Result<()> {
    let mut confirmed = output.progress.confirmed.subscribe();
    // The place up to which there is nothing more, while no transaction is under way.
    let (mut reached, mut is_in_transaction, mut skipped) =
        (BEGINNING, false, Instant::now() - SKIP_EVERY);
    loop {
        if output.is_full() {
            output.flush().await;
        }
        if output.messages.is_empty() {
            client.update_applied_lsn(Lsn::from_u64(*confirmed.borrow_and_update()));
        }
        let event = match tokio::task::coop::unconstrained(client.recv()).now_or_never() {
            Some(event) => event,
            None => {
                // The client's task may only need its turn to have more.
                tokio::task::yield_now().await;
                match client.recv().now_or_never() {
                    Some(event) => event,
                    None => {
                        output.flush().await;
                        tokio::select! {
                            event = client.recv() => event,
                            _ = confirmed.changed() => continue,
                            () = sleep_until(skipped + SKIP_EVERY), if !is_in_transaction && reached > output.next => {
                                skipped = Instant::now();
                                output.skip_to(reached).await;
                                continue;
                            }
                        }
                    }
                }
            }
        };
        let event = event.map_err(|error| replication::failure(&captures.database, error));
        let taken = match event
            .and_then(|event| event.ok_or_else(|| failure::broken("replication has ended")))
        {
            Ok(ReplicationEvent::Begin { final_lsn, commit_time_micros, .. }) => {
                is_in_transaction = true;
                changes.begin(final_lsn.as_u64(), commit_time_micros);
                Ok(())
            }
            Ok(ReplicationEvent::Commit { end_lsn, .. }) => {
                (is_in_transaction, reached) = (false, Sequence::pair(end_lsn.as_u64(), 0));
                Ok(())
            }
            Ok(ReplicationEvent::KeepAlive { wal_end, .. }) if !is_in_transaction => {
                reached = reached.max(Sequence::pair(wal_end.as_u64(), 0));
                Ok(())
            }
            Ok(ReplicationEvent::XLogData { data, .. }) => match pgoutput::parse(&data) {
                Ok(Change::Relation(columns, identity)) => {
                    changes.describe(columns, &identity).await
                }
                Ok(change) => changes.take(change, output),
                Err(error) => Err(error),
            },
            other => other.map(drop),
        };
        if let Err(error) = taken {
            output.flush().await;
            return Err(error.with_server(captures.address().server()));
        }
    }
}
