//! Asks the cluster what has become of cursors. Every loss but a shortened `until` is decided here.

use std::{
    collections::{BTreeMap, HashMap, hash_map::Entry},
    sync::Arc,
    time::Duration,
};

use bytes::BytesMut;
use rdkafka::consumer::Consumer;
use sea_streamer_types::{Loss, Position, Result, ShardId, StreamName, backend::Cursor};

use crate::{
    Kafka,
    client::Fetcher,
    identity::Identities,
    inbox::Raw,
    offsets::list_of,
    probe,
    seam::{Finding, Seam},
    topics::Described,
};

pub(crate) struct Checked {
    /// The partition's beginning.
    pub(crate) first: Cursor,
    /// Why the cursor does not belong to the partition. Trimming is no such reason.
    pub(crate) loss: Option<Loss>,
    previous: Previous,
}

#[derive(Clone, Copy, PartialEq)]
enum Previous {
    /// It is there, or nothing is known of it.
    Unremarkable,
    Trimmed,
    Missing,
}

impl Kafka {
    /// `patience` is how long a broker may take to hear of a cursor's topic.
    pub(crate) async fn check(
        &self,
        cursors: &[(ShardId, Cursor)],
        patience: Duration,
    ) -> Result<Vec<Checked>> {
        let (control, asked) = (self.control.clone(), cursors.to_vec());
        let mut all = self.config.blocking(move || examine(&control, &asked, patience)).await?;
        let mut keeps_all = HashMap::new();
        for ((shard, at), checked) in cursors.iter().zip(&mut all) {
            let topic = shard.stream();
            if checked.previous == Previous::Missing && !keeps_all.contains_key(topic) {
                keeps_all.insert(topic, self.is_never_compacted(topic).await?);
            }
            if checked.previous == Previous::Missing && keeps_all[topic] {
                checked.loss = Some(Loss::RolledBack);
            } else if checked.previous != Previous::Unremarkable {
                self.without_previous.lock().insert(shard.clone(), at.to_string());
            }
        }
        Ok(all)
    }

    /// False also if we may not know.
    async fn is_never_compacted(&self, topic: &StreamName) -> Result<bool> {
        Ok(match self.topics.settings_of_existing(topic, Duration::ZERO).await? {
            Described::Known(settings) => !settings.compacts(),
            Described::Withheld(_) => false,
        })
    }

    /// What a reader should compare before it goes on from this cursor.
    pub(crate) fn seam_before(&self, shard: &ShardId, at: Cursor) -> Option<Seam> {
        let is_gone = self.without_previous.lock().get(shard) == Some(&at.to_string());
        Seam::before(at, probe::sees_aborted(&self.config)).filter(|_| !is_gone)
    }
}

fn examine(
    control: &Arc<Fetcher>,
    cursors: &[(ShardId, Cursor)],
    patience: Duration,
) -> Result<Vec<Checked>> {
    let shards: Vec<_> = cursors.iter().map(|(shard, _)| shard.clone()).collect();
    let has_all = |topics: &Identities| !cursors.iter().any(|(shard, at)| topics.lacks(shard, *at));
    let topics = control.settled_topics(shards.iter(), patience, has_all)?;
    let firsts = control.locate_in(&topics, &shards, Position::Earliest)?;
    let stable_ends = control.locate_in(&topics, &shards, Position::Latest)?;
    // An open transaction holds the end back for readers, but a cursor past it may be sound.
    let is_ahead = |((_, at), end): (&(ShardId, Cursor), &Cursor)| at.next > end.next;
    let ends = if cursors.iter().zip(&stable_ends).any(is_ahead) {
        probe::high_watermarks(&control.config, &topics, &shards)?
    } else {
        stable_ends.clone()
    };

    let (mut all, mut seams) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for (index, (shard, at)) in cursors.iter().enumerate() {
        let loss = if topics.lacks(shard, *at) {
            Some(Loss::Replaced)
        } else {
            at.check(ends[index], None)
        };
        let mut checked = Checked { first: firsts[index], loss, previous: Previous::Unremarkable };
        match Seam::before(*at, probe::sees_aborted(&control.config)).filter(|_| loss.is_none()) {
            Some(seam) if seam.previous < checked.first.next => {
                checked.previous = Previous::Trimmed
            }
            Some(seam) if seam.previous < stable_ends[index].next => {
                seams.entry(shard.stream()).or_default().push((index, shard.clone(), seam));
            }
            _ => {}
        }
        all.push(checked);
    }
    if seams.is_empty() {
        return Ok(all);
    }
    let probe = probe::client(&control.config)?;
    for seams in seams.into_values() {
        for (index, finding) in read_seams(&probe, seams)? {
            match finding {
                Finding::Intact => {}
                Finding::Missing => all[index].previous = Previous::Missing,
                Finding::Changed => all[index].loss = Some(Loss::RolledBack),
            }
        }
    }
    Ok(all)
}

/// The seams are in one topic, because an end-of-partition event does not name its own.
fn read_seams(
    probe: &Arc<Fetcher>,
    mut seams: Vec<(usize, ShardId, Seam)>,
) -> Result<Vec<(usize, Finding)>> {
    let mut findings = Vec::new();
    while !seams.is_empty() {
        // A partition can be read from one place at a time, so a second cursor in it has to wait.
        let (mut open, mut starts) = (HashMap::new(), Vec::new());
        for (index, shard, seam) in std::mem::take(&mut seams) {
            if let Entry::Vacant(place) = open.entry(shard.index()) {
                starts.push((shard.clone(), Cursor::new(seam.previous, None)));
                place.insert((index, shard, seam));
            } else {
                seams.push((index, shard, seam));
            }
        }
        probe::assign(probe, &starts)?;
        while !open.is_empty() {
            let (partition, finding) = match probe::next(probe)? {
                Ok(message) => {
                    let raw = Raw::of(&message);
                    let partition = raw.source().1;
                    let Some((_, shard, seam)) = open.get_mut(&partition) else { continue };
                    (partition, seam.meet(&raw.to_message(shard, &mut BytesMut::new())))
                }
                Err(probe::End(partition)) => {
                    (partition, open.get(&partition).map(|(_, _, seam)| seam.finish()))
                }
            };
            if let Some(finding) = finding
                && let Some((index, shard, _)) = open.remove(&partition)
            {
                findings.push((index, finding));
                _ = probe.client.incremental_unassign(&list_of(&[shard]));
            }
        }
    }
    Ok(findings)
}
