use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use crate::{
    Error, ErrorKind, Record, Result, ShardId, StreamName, backend::Writer,
    model::limits::check_expected_shards, shard_for_key,
};

const REFRESH: Duration = Duration::from_secs(5);
const REMEMBERED_STREAMS: usize = 100_000;
const SPREAD_SINGLY: usize = 1000;

/// Picks each record's shard.
pub(crate) struct Router {
    expected_shards: Option<u32>,
    /// Overrides that for single streams.
    pub(crate) expected_by_stream: HashMap<StreamName, u32>,
    /// Whether a record may name any shard at all, because the backend records no count.
    any_shard: bool,
    routes: HashMap<StreamName, Route>,
}

struct Route {
    shards: u32,
    turn: u32,
    /// The records that have gone to the shards in turn, and how many more the present turn takes.
    spread: usize,
    left_in_turn: usize,
    prepared: Instant,
}

impl Router {
    pub(crate) fn new(expected_shards: Option<u32>, has_shard_counts: bool) -> Self {
        Self {
            expected_shards,
            any_shard: !has_shard_counts,
            expected_by_stream: HashMap::new(),
            routes: HashMap::new(),
        }
    }

    pub(crate) fn forget(&mut self) {
        self.routes.clear();
    }

    /// Sets the number of each record's shard. Returns the places of those that can have none, in
    /// order, with the reasons.
    ///
    /// # Errors
    /// A retryable one, if a stream's shard count cannot be learnt now.
    pub(crate) async fn route(
        &mut self,
        writer: &mut dyn Writer,
        records: &mut [(ShardId, Record)],
    ) -> Result<Vec<(usize, Error)>> {
        if self.routes.len() > REMEMBERED_STREAMS {
            self.forget();
        }
        let (mut refused, mut places, any_shard) = (Vec::new(), 0.., self.any_shard);
        let mut refused_streams: HashMap<StreamName, Error> = HashMap::new();
        for run in records.chunk_by_mut(|a, b| a.0.stream() == b.0.stream()) {
            let (stream, count) = (run[0].0.stream().clone(), run.len());
            self.doubt_if_exceeded(&stream, run);
            let mut route = match refused_streams.get(&stream) {
                Some(error) => Err(error.clone()),
                None => self
                    .prepared(writer, &stream)
                    .await
                    .map_err(|it| it.with_unusable_stream(&stream)),
            };
            match &route {
                Err(error) if error.is_retryable() => return Err(error.clone()),
                Err(error) => _ = refused_streams.insert(stream.clone(), error.clone()),
                Ok(_) => {}
            }
            for ((shard, record), place) in run.iter_mut().zip(&mut places) {
                let route = route.as_mut().map_err(|error| error.clone());
                match route.and_then(|route| route.pick(&stream, record, any_shard, count)) {
                    Ok(index) => shard.index = index,
                    Err(error) => refused.push((place, error)),
                }
            }
        }
        Ok(refused)
    }

    /// A record that names a shard beyond the known ones may be for one that has just been added.
    fn doubt_if_exceeded(&mut self, stream: &StreamName, run: &[(ShardId, Record)]) {
        let Some(highest) = run.iter().filter_map(|(_, record)| record.shard()).max() else {
            return;
        };
        if !self.any_shard && self.routes.get(stream).is_some_and(|route| highest >= route.shards) {
            self.routes.remove(stream);
        }
    }

    async fn prepared(
        &mut self,
        writer: &mut dyn Writer,
        stream: &StreamName,
    ) -> Result<&mut Route> {
        let known = self.routes.get(stream).map(|route| (route.shards, route.prepared));
        let expected = self.expected_by_stream.get(stream).copied().or(self.expected_shards);
        let (shards, prepared) = match known {
            Some(known) if known.1.elapsed() < REFRESH => known,
            _ => match (writer.prepare(stream, expected).await, known) {
                (Ok(shards), _) => {
                    check_expected_shards(stream, shards, expected)?;
                    (shards.max(1), Instant::now())
                }
                (Err(error), Some((shards, _))) if error.is_retryable() => (shards, Instant::now()),
                (Err(error), _) => return Err(error),
            },
        };
        let route = self.routes.entry(stream.clone()).or_insert_with(|| Route {
            shards,
            // Many short-lived producers must not all begin with shard 0.
            turn: fastrand::u32(..),
            spread: 0,
            left_in_turn: 0,
            prepared,
        });
        (route.shards, route.prepared) = (shards, prepared);
        Ok(route)
    }
}

impl Route {
    #[inline]
    fn pick(
        &mut self,
        stream: &StreamName,
        record: &Record,
        any_shard: bool,
        batch: usize,
    ) -> Result<u32> {
        Ok(match (record.shard(), record.key()) {
            (Some(index), _) if index < self.shards || any_shard => index,
            (Some(index), _) => {
                let message = format!("there is no shard {index}; the last is {}", self.shards - 1);
                return Err(Error::new(ErrorKind::NotFound, message)
                    .with_stream(stream)
                    .with_bad_record(true));
            }
            (None, _) if self.shards == 1 => 0,
            (None, Some(key)) => shard_for_key(key, self.shards),
            (None, None) => self.in_turn(batch),
        })
    }

    /// Servers write a run to one shard faster than a record to each. So turns grow longer under
    /// load, but stay small beside what each shard has had, which keeps the shards even.
    fn in_turn(&mut self, batch: usize) -> u32 {
        self.left_in_turn = self.left_in_turn.min(batch);
        if self.left_in_turn == 0 || self.turn >= self.shards {
            let share = self.spread.saturating_sub(SPREAD_SINGLY) / self.shards as usize;
            self.left_in_turn = (share / 8).min(batch / 4).max(1);
            self.turn = (self.turn % self.shards + 1) % self.shards;
        }
        (self.spread, self.left_in_turn) = (self.spread.saturating_add(1), self.left_in_turn - 1);
        self.turn
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn turns_grow_longer_and_shards_stay_even(shards in 2u32..65, batch in 1usize..1001, batches in 1usize..100) {
            let mut route = Route { shards, turn: 0, spread: 0, left_in_turn: 0, prepared: Instant::now() };
            let mut counts = vec![0; shards as usize];
            for _ in 0..batches {
                (0..batch).for_each(|_| counts[route.in_turn(batch) as usize] += 1);
            }
            let mean = batch * batches / shards as usize;
            prop_assert!(counts.iter().all(|&count: &usize| count.abs_diff(mean) <= 1 + mean / 4), "{counts:?}");
        }
    }
}
