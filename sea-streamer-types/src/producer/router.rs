use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use crate::{
    Error, ErrorKind, Record, Result, ShardId, StreamName, backend::Writer, shard_for_key,
    stream::check_expected_shards,
};

const REFRESH: Duration = Duration::from_secs(5);
const REMEMBERED_STREAMS: usize = 100_000;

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

    /// Gives each record its shard, or the reason that it has none.
    ///
    /// # Errors
    /// A retryable one, if a stream's shard count cannot be learnt now.
    pub(crate) async fn route<'a>(
        &mut self,
        writer: &mut dyn Writer,
        records: impl IntoIterator<Item = &'a Record>,
    ) -> Result<Vec<Result<ShardId>>> {
        if self.routes.len() > REMEMBERED_STREAMS {
            self.forget();
        }
        let mut records = records.into_iter().peekable();
        let mut shards = Vec::with_capacity(records.size_hint().0);
        let mut refused: HashMap<&StreamName, Error> = HashMap::new();
        let any_shard = self.any_shard;
        // One look-up serves each run of records for the same stream.
        while let Some(&first) = records.peek() {
            let stream = first.stream().ok_or_else(super::no_stream)?;
            let mut route = match refused.get(stream) {
                Some(error) => Err(error.clone()),
                None => self.prepared(writer, stream).await,
            };
            match &route {
                Err(error) if error.is_retryable() => return Err(error.clone()),
                Err(error) => _ = refused.insert(stream, error.clone()),
                Ok(_) => {}
            }
            while let Some(record) = records.next_if(|record| record.stream() == Some(stream)) {
                shards.push(match &mut route {
                    Ok(route) => route.pick(stream, record, any_shard),
                    Err(error) => Err(error.clone()),
                });
            }
        }
        Ok(shards)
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
            turn: uuid::Uuid::new_v4().as_fields().0,
            prepared,
        });
        (route.shards, route.prepared) = (shards, prepared);
        Ok(route)
    }
}

impl Route {
    fn pick(&mut self, stream: &StreamName, record: &Record, any_shard: bool) -> Result<ShardId> {
        let index = match (record.shard(), record.key()) {
            (Some(index), _) if index < self.shards || any_shard => index,
            (Some(index), _) => {
                let message = format!("there is no shard {index}; the last is {}", self.shards - 1);
                return Err(Error::new(ErrorKind::NotFound, message).with_stream(stream));
            }
            (None, _) if self.shards == 1 => 0,
            (None, Some(key)) => shard_for_key(key, self.shards),
            (None, None) => {
                self.turn = (self.turn % self.shards + 1) % self.shards;
                self.turn
            }
        };
        Ok(ShardId::new(stream, index))
    }
}
