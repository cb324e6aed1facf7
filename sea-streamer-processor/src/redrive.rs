//! Sends dead letters back to where they came from.

use std::collections::{HashMap, hash_map::Entry};

use sea_streamer_socket::SeaStreamer;
use sea_streamer_types::{
    ConsumerOptions, Message, Mode, Position, Producer, ProducerOptions, Record, Result,
    StreamName, Streamer, Until, shard_for_key,
};

use crate::{
    letter::{self, HOLDS, OMITTED, REPARTITION, REPARTITION_SERVER},
    scan::message_at,
};

const BATCH: usize = 1000;

/// What [`redrive`] has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Redriven {
    /// Letters that were sent back.
    pub sent: u64,
    /// Letters that came from other servers, and are left for a call with those.
    pub elsewhere: u64,
    /// Letters that hold no input that is still to be had, and other messages. Each is named in the log.
    pub unfit: u64,
}

/// Sends the dead letters that came from `server` back to the ends of their streams, as they first were.
///
/// `letters` names their stream, in which they stay. Its `group=`, or else one for this server, remembers
/// how far this has come, so the next call takes only newer letters. `from=` and `until=` narrow it.
/// A letter's headers never decide which server is written to.
///
/// # Errors
/// Either server's, or a stream that a letter came from no longer exists.
///
/// # Cancel safety
/// The next call may send some letters again.
pub async fn redrive(letters: &SeaStreamer, server: &SeaStreamer) -> Result<Redriven> {
    let group =
        format!("sea-streamer.redrive.{:08x}", shard_for_key(server.server().as_bytes(), u32::MAX));
    let options = ConsumerOptions::new().group(group).mode(Mode::Resumable).until(Until::End);
    let mut consumer = letters.url_consumer(options).await?;
    let (mut done, mut producers) = (Redriven::default(), HashMap::new());
    let sending = async {
        while let Some(batch) = consumer.next_batch(BATCH, std::time::Duration::ZERO).await? {
            for letter in &batch {
                let from = letter::field(letter, REPARTITION_SERVER)
                    .or(letter::field(letter, letter::SERVER));
                let from = from.filter(|from| !from.is_empty() && *from != server.server());
                if let Some(from) = from
                    && !has_moved_to(letter, server).await?
                {
                    if done.elsewhere == 0 {
                        tracing::warn!(
                            "message {} of {} came from {from:?}",
                            letter.sequence(),
                            letter.shard_id()
                        );
                    }
                    done.elsewhere += 1;
                } else if let Some((stream, record)) = way_back(letter, server).await? {
                    // One at a time, so that a refusal leaves those before it acknowledged.
                    producer(&mut producers, server, stream).await?.send(record).await?.await?;
                    done.sent += 1;
                } else {
                    let (sequence, shard) = (letter.sequence(), letter.shard_id());
                    tracing::warn!(
                        "message {sequence} of {shard} holds no input that could be sent back"
                    );
                    done.unfit += 1;
                }
                consumer.ack(letter);
            }
        }
        Result::Ok(())
    };
    let sent = sending.await;
    sent.and(consumer.close().await).map(|()| done)
}

/// Whether the letter is of a repartitioning that this server has too, as after an import.
async fn has_moved_to(letter: &Message, server: &SeaStreamer) -> Result<bool> {
    let Some(stream) = letter::field(letter, REPARTITION) else { return Ok(false) };
    Ok(server.backend().shard_counts(&[stream.into()], None).await? != [None])
}

async fn producer<'a>(
    producers: &'a mut HashMap<StreamName, Producer>,
    server: &SeaStreamer,
    stream: StreamName,
) -> Result<&'a Producer> {
    Ok(match producers.entry(stream) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(free) => {
            // A producer would create a stream that nobody reads.
            server.describe_stream(free.key()).await?;
            let producer = server.producer(free.key(), ProducerOptions::new()).await?;
            free.insert(producer)
        }
    })
}

async fn way_back(letter: &Message, server: &SeaStreamer) -> Result<Option<(StreamName, Record)>> {
    if let Some(repartition) = letter::field(letter, REPARTITION) {
        return Ok(Some((repartition.into(), letter::original(letter))));
    }
    let Some(origin) = letter::origin(letter).filter(|_| letter::field(letter, HOLDS).is_none())
    else {
        return Ok(None);
    };
    let (shard, mut record) = (&origin.shard, letter::original(letter));
    if letter::field(letter, OMITTED).is_some() {
        let backend = server.backend();
        server.describe_stream(shard.stream()).await?;
        let at = backend
            .locate(std::slice::from_ref(shard), Position::Sequence(origin.sequence))
            .await?;
        let Some(&at) = at.first() else { return Ok(None) };
        let kept = message_at(&*backend, None, shard, at)
            .await?
            .filter(|it| it.sequence() == origin.sequence);
        let Some(kept) = kept else { return Ok(None) };
        record = kept.into();
    }
    // A key's shard may have changed since.
    let record = if record.key().is_none() { record.with_shard(shard.index()) } else { record };
    Ok(Some((shard.stream().clone(), record)))
}
