//! Asks the server for the evidence that [`loss`](crate::loss) judges a cursor by.

use sea_streamer_types::{Loss, Result, ShardId, Timestamp, backend::Cursor};

use crate::{
    Redis,
    entry::Entries,
    loss::{self, Evidence, Previous},
    net::Link,
    wire::{Pipeline, Reply},
};

/// Bounds the work that an entry with very many fields can cause.
const MOST_FIELDS_TRIED: usize = 256;

/// What a shard holds in the place of a cursor's previous message, and its size in bytes.
pub(crate) type Found = (Previous, usize);

impl Redis {
    /// Adds the command that fetches the cursor's previous message, and returns whether it has one.
    pub(crate) fn ask_previous(&self, pipeline: &mut Pipeline, key: &str, cursor: Cursor) -> bool {
        let Some(id) = cursor.previous().map(|id| id.to_string()) else { return false };
        pipeline.cmd("XRANGE").key(key).arg((&id, &id));
        true
    }

    /// `None` if the entry did not fit into the reply.
    pub(crate) fn read_previous(
        &self,
        shard: &ShardId,
        cursor: Cursor,
        reply: Reply,
    ) -> Result<Option<Found>> {
        let Some(entry) = reply.list().map_err(|error| error.with_stream(shard.stream()))?.next()
        else {
            return Ok(Some((Previous::Missing, 0)));
        };
        let decoded = |field| Entries::one(shard, field, entry.clone());
        let matches = |mut entry: Entries<'_>| {
            let message = entry.next().and_then(Result::ok);
            message.is_some_and(|message| cursor.check(cursor, Some(&message)).is_none())
        };
        let ours = decoded(&self.server.options.field);
        if ours.is_hollow() {
            return Ok(None);
        }
        let bytes = ours.bytes();
        if matches(ours) {
            return Ok(Some((Previous::Same, bytes)));
        }
        // Whoever made the cursor may have had another `field=`, or one that the entry lacks.
        let [_, fields] = entry.clone().tuple()?;
        let names =
            fields.pairs()?.take(MOST_FIELDS_TRIED).filter_map(|(name, _)| name.text().ok());
        let is_same = (names.chain(["\0".to_owned()]))
            .any(|field| matches(Entries::one(shard, &field, entry.clone())));
        Ok(Some((if is_same { Previous::Same } else { Previous::Other }, bytes)))
    }

    /// Looks for each cursor's previous message.
    pub(crate) async fn find_previous(
        &self,
        link: &Link,
        cursors: &[(&ShardId, Cursor)],
    ) -> Result<Vec<Found>> {
        let mut found = vec![(Previous::Unknown, 0); cursors.len()];
        let mut open: Vec<_> =
            (0..cursors.len()).filter(|&index| cursors[index].1.previous().is_some()).collect();
        let mut at_once = open.len();
        while !open.is_empty() {
            let asked = open.split_off(open.len().saturating_sub(at_once));
            let mut pipeline = Pipeline::new().sieved();
            for &index in &asked {
                let (shard, cursor) = cursors[index];
                self.ask_previous(&mut pipeline, &self.key(shard), cursor);
            }
            at_once = 1;
            for (index, reply) in asked.into_iter().zip(link.run(&pipeline).await?) {
                let (shard, cursor) = cursors[index];
                match self.read_previous(shard, cursor, reply)? {
                    Some(previous) => (found[index], at_once) = (previous, at_once + 1),
                    None => open.push(index),
                }
            }
        }
        Ok(found)
    }

    pub(crate) async fn check(
        &self,
        cursors: &[(ShardId, Cursor)],
    ) -> Result<Vec<(Cursor, Option<Loss>)>> {
        let cursors: Vec<_> = cursors.iter().map(|(shard, cursor)| (shard, *cursor)).collect();
        let shards: Vec<_> = cursors.iter().map(|(shard, _)| *shard).collect();
        // In this order, the extent accounts for a message that has just been trimmed.
        let found = self.find_previous(&self.control, &cursors).await?;
        let extents = self.extents(&self.control, &shards).await?;
        let mut checked = Vec::with_capacity(cursors.len());
        for (((shard, mut cursor), (previous, _)), extent) in
            cursors.into_iter().zip(found).zip(extents)
        {
            // Without a fingerprint, only counting shows a stream that was cut short and has grown back.
            let is_inside = extent.beginning().next < cursor.next && cursor.next <= extent.end.next;
            let mut counted = None;
            if previous == Previous::Unknown && cursor.ordinal.is_some() && is_inside {
                counted = self.ordinal(shard, cursor.next).await?;
            }
            let ahead = counted.map_or(0, |before| extent.added.saturating_sub(before));
            let evidence = Evidence { previous, extent, now: Timestamp::now() };
            checked.push(match loss::diagnose(cursor, ahead, evidence) {
                Some((to, loss)) => (to, Some(loss)),
                None => {
                    cursor.ordinal =
                        counted.filter(|_| extent.deleted.is_none()).or(cursor.ordinal);
                    (cursor, None)
                }
            });
        }
        Ok(checked)
    }
}
