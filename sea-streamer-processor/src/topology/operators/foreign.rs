//! Joining each row of a table to the row of another that it refers to.
//!
//! Both tables are sent to an index that is sharded by the foreign key, and the results are sent back by the
//! left key. That makes three stages and no loop. A left row that changes its foreign key has results on
//! their way from two shards, in any order, so each has the version of its left row, and stale ones are dropped.

use std::sync::Arc;

use sea_streamer_types::{Bytes, IntoKey, Result};
use serde::{Deserialize, Serialize};

use super::{Stream, Table};
use crate::topology::{
    Data, Meta,
    change::Change,
    context::Context,
    event::Event,
    graph::{Emits, INDEX, Node, NodeId},
    program::{Naming, Outlet},
    state::{Clock, RowKey, Store, Tag, after, beyond, split_tail},
    timers::AT_ONCE,
};

/// A right row's update is joined to so many left rows at once. Any more are joined by timers, over as
/// many commits as it takes.
const PAGE: usize = 256;

/// What the index is told of a left row, and what it answers. Its key is the foreign key on the way there.
#[derive(Clone, Serialize, Deserialize)]
struct Versioned<T> {
    /// It rises with each of the left row's updates.
    version: u64,
    /// The row has another foreign key from this version on, so a second message has the same version.
    has_moved: bool,
    news: T,
}

#[derive(Clone, Serialize, Deserialize)]
enum Request<V> {
    Join(V),
    /// It has no foreign key.
    Alone(V),
    Delete,
    /// It now refers to another row.
    Leave,
}

#[derive(Clone, Serialize, Deserialize)]
enum Answer<R> {
    Joined(R),
    Unmatched,
    Deleted,
    /// This shard has no more to say of it.
    Left,
}

type Joiner<V, W, R> = Arc<dyn Fn(V, Option<W>) -> Option<R> + Send + Sync>;

/// Has each right row, and as its members the left rows that refer to it.
struct Index<V, W, R> {
    node: NodeId,
    store: Store,
    join: Joiner<V, W, R>,
    is_inner: bool,
    out: Outlet<Versioned<Answer<R>>>,
}

impl<V: Data, W: Data, R: Data> Index<V, W, R> {
    fn answer(&self, left: V, right: Option<W>) -> Answer<R> {
        (self.join)(left, right).map_or(Answer::Unmatched, Answer::Joined)
    }

    fn on_left(
        &self,
        cx: &mut Context,
        meta: Meta,
        request: Versioned<(Bytes, Request<V>)>,
    ) -> Result<()> {
        let Versioned { version, has_moved, news: (key, request) } = request;
        let (store, foreign) = (&self.store, meta.key().unwrap_or_default());
        let member = store.with_tail(Tag::Member, foreign, &key);
        let (mut right, mut time) = (None, meta.time);
        // As in Kafka Streams, only an inner join's deletion has the later of the two times.
        if (matches!(request, Request::Join(_))
            || self.is_inner && matches!(request, Request::Delete))
            && let Some((row, written)) = store.get_cached(&mut cx.rows, &store.row(foreign))?
        {
            (right, time) = (Some(row), time.max(written));
        }
        match &request {
            Request::Join(left) => store.put(&mut cx.rows, &member, &(version, left), meta.time)?,
            _ => cx.rows.delete(&member)?,
        }
        let news = match request {
            Request::Join(left) | Request::Alone(left) => self.answer(left, right),
            Request::Delete => Answer::Deleted,
            Request::Leave => Answer::Left,
        };
        self.out.emit(
            cx,
            Meta { key: Some(key), time, ..meta },
            Some(Versioned { version, has_moved, news }),
        )
    }

    fn on_right(&self, cx: &mut Context, Event { meta, value }: Event<W>) -> Result<()> {
        let (store, foreign) = (&self.store, meta.key().unwrap_or_default());
        match &value {
            Some(value) => {
                store.put_cached(&mut cx.rows, &store.row(foreign), value.clone(), meta.time)?
            }
            None => cx.rows.delete(&store.row(foreign))?,
        }
        let first = store.with_tail(Tag::Member, foreign, b"");
        let page = cx.rows.scan_front(&first, &beyond(&first), PAGE)?;
        if page.len() == PAGE {
            // The timers need the update's time, even if that is a deletion.
            store.put_cached(
                &mut cx.rows,
                &store.with_tail(Tag::Note, foreign, b""),
                (),
                meta.time,
            )?;
            self.go_on_from(cx, foreign, b"");
            return Ok(());
        }
        page.iter().try_for_each(|(member, row)| self.rejoin(cx, &meta, member, row, value.clone()))
    }

    fn rejoin(
        &self,
        cx: &mut Context,
        meta: &Meta,
        member: &[u8],
        row: &[u8],
        right: Option<W>,
    ) -> Result<()> {
        let ((version, left), _) = self.store.decode(row)?;
        let key = Bytes::copy_from_slice(split_tail(self.store.name_in(member)).1);
        let answer = Versioned { version, has_moved: false, news: self.answer(left, right) };
        self.out.emit(cx, Meta { key: Some(key), ..meta.clone() }, Some(answer))
    }

    /// Its timer sorts after those of the members.
    fn go_on_from(&self, cx: &mut Context, foreign: &[u8], key: &[u8]) {
        let name = self.store.with_tail(Tag::Note, foreign, key);
        cx.set_timer(self.node, &self.store, Clock::Event, AT_ONCE, self.store.name_in(&name));
    }

    /// Each member has a timer of its own, so that one that fails does not stop the others.
    fn on_timer(&self, cx: &mut Context, name: &[u8]) -> Result<()> {
        let (store, (foreign, key)) = (&self.store, split_tail(name));
        let (member, note) =
            (store.with_tail(Tag::Member, foreign, key), store.with_tail(Tag::Note, foreign, b""));
        if name.first() == Some(&(Tag::Member as u8)) {
            let Some(row) = cx.rows.read(&member, RowKey::from_slice)? else { return Ok(()) };
            let right =
                store.get_cached(&mut cx.rows, &store.row(foreign))?.map(|(right, _)| right);
            let time =
                store.get_cached::<()>(&mut cx.rows, &note)?.map_or(cx.time, |((), time)| time);
            return self.rejoin(cx, &Meta::keyless(time), &member, &row, right);
        }
        let page =
            cx.rows.scan(&member, &beyond(&store.with_tail(Tag::Member, foreign, b"")), PAGE)?;
        for (member, _) in &page {
            cx.set_timer(self.node, store, Clock::Event, AT_ONCE, store.name_in(member));
        }
        match page.last() {
            Some((last, _)) => {
                self.go_on_from(cx, foreign, &after(split_tail(store.name_in(last)).1))
            }
            None => cx.rows.delete(&note)?,
        }
        Ok(())
    }
}

/// What the results' shard knows of a left row. It is kept while there is one, or a shard may have more about it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Latest {
    version: u64,
    exists: bool,
    /// The moves of which only one of the two messages has come.
    unpaired: Vec<u64>,
}

impl Latest {
    /// Returns the row's new result, if this answer has one.
    fn hear<R>(
        &mut self,
        Versioned { version, has_moved, news }: Versioned<Answer<R>>,
    ) -> Option<Option<R>> {
        if has_moved && self.unpaired.extract_if(.., |other| *other == version).count() == 0 {
            self.unpaired.push(version);
        }
        let (exists, result) = match news {
            _ if version < self.version => return None,
            Answer::Left => return None,
            Answer::Joined(result) => (true, Some(result)),
            Answer::Unmatched => (true, None),
            Answer::Deleted => (false, None),
        };
        (self.version, self.exists) = (version, exists);
        Some(result)
    }

    fn is_needed(&self) -> bool {
        self.exists || !self.unpaired.is_empty()
    }
}

/// The messages for one update of a left row, each with the foreign key that it goes to.
fn requests<V>(
    key: &Bytes,
    from: Option<Bytes>,
    to: Option<(Option<Bytes>, V)>,
) -> Vec<(Bytes, Request<V>)> {
    let Some((foreign, row)) = to else {
        return Vec::from_iter(from.map(|from| (from, Request::Delete)));
    };
    let (to, request) = match foreign {
        Some(foreign) => (foreign, Request::Join(row)),
        None => (key.clone(), Request::Alone(row)),
    };
    let leave = from.filter(|from| *from != to).map(|from| (from, Request::Leave));
    leave.into_iter().chain([(to, request)]).collect()
}

impl<V: Data> Table<V> {
    /// Joins each row to the row of `other` whose key `foreign_key` takes from it, into the store `name`. The
    /// result has this table's keys, and follows the updates of both. The tables' shards need not match.
    pub fn join_foreign<W: Data, K: IntoKey, R: Data>(
        &self,
        name: &str,
        other: &Table<W>,
        foreign_key: impl Fn(&V) -> K + Send + Sync + 'static,
        join: impl Fn(V, W) -> R + Send + Sync + 'static,
    ) -> Table<R> {
        let join = Arc::new(move |left, right: Option<W>| Some(join(left, right?)));
        self.refer(true, name, other, move |row| Some(foreign_key(row)), join)
    }

    /// Like [`join_foreign`](Self::join_foreign), also for the rows that refer to nothing, or to no row.
    pub fn left_join_foreign<W: Data, K: IntoKey, R: Data>(
        &self,
        name: &str,
        other: &Table<W>,
        foreign_key: impl Fn(&V) -> Option<K> + Send + Sync + 'static,
        join: impl Fn(V, Option<W>) -> R + Send + Sync + 'static,
    ) -> Table<R> {
        let join = Arc::new(move |left, right| Some(join(left, right)));
        self.refer(false, name, other, foreign_key, join)
    }

    fn refer<W: Data, K: IntoKey, R: Data>(
        &self,
        is_inner: bool,
        name: &str,
        other: &Table<W>,
        foreign_key: impl Fn(&V) -> Option<K> + Send + Sync + 'static,
        join: Joiner<V, W, R>,
    ) -> Table<R> {
        let (topology, stored) = (&self.changes.topology, self.changes.topology.stored_name(name));
        let through = |suffix| topology.unused_repartition_name(&format!("{stored}{suffix}"));
        let left = self.subscriptions(foreign_key).repartition_with(&through("-left"), Vec::new());
        let right = other.changes.then(
            other.changes.node("updates").emitting(Emits::DerivedRows),
            |cx, Event { meta, value }, scope| scope.out.emit(cx, meta, Change::parts(value).1),
        );
        let right = right.repartition_with(&through("-right"), Vec::new());

        let store = Store::new(&format!("{stored}{INDEX}"));
        let node = left
            .node_with("foreign-key index", &right)
            .with_store(&store)
            .emitting(Emits::DerivedRows);
        let node = node.holding::<W>(b'k', &store).holding::<(u64, V)>(Tag::Member as u8, &store);
        let (port, parents) =
            (topology.add(Node { is_index: true, ..node }), [left.port, right.port]);
        if topology.admits(&right.topology) {
            topology.wire(port, move |wiring| {
                let index = Arc::new(Index {
                    node: port.node,
                    store: store.clone(),
                    join: join.clone(),
                    is_inner,
                    out: wiring.outlet(false),
                });
                let (left, right) = (index.clone(), index.clone());
                wiring.connect(parents[0], move |cx, Event { meta, value }| {
                    value.map_or(Ok(()), |request| left.on_left(cx, meta, request))
                });
                wiring.connect(parents[1], move |cx, event| right.on_right(cx, event));
                wiring
                    .on_timer(&store, Naming::Row, move |cx, _, _, name| index.on_timer(cx, name));
            });
        }
        let label = if is_inner { "foreign-key join" } else { "foreign-key left join" };
        let answers = Stream::<Versioned<Answer<R>>>::at(topology, port, true);
        latest_results(&answers.repartition_with(&through(""), Vec::new()), Store::new(&stored))
            .upsert(label, name, |_, _, result| Some(result))
    }

    fn subscriptions<K: IntoKey>(
        &self,
        foreign_key: impl Fn(&V) -> Option<K> + Send + Sync + 'static,
    ) -> Stream<Versioned<(Bytes, Request<V>)>> {
        let node = self.changes.node("foreign-key").emitting(Emits::DerivedRows);
        self.changes.then(node, move |cx, Event { meta, value }, scope| {
            let (key, (old, new)) = (meta.key.clone().unwrap_or_default(), Change::parts(value));
            let foreign = |row: &V| foreign_key(row).map(K::into_key).transpose();
            // A row without a foreign key goes by its own, so that its messages too keep their order.
            let from =
                old.map(|old| foreign(&old).map(|it| it.unwrap_or(key.clone()))).transpose()?;
            let requests =
                requests(&key, from, new.map(|new| foreign(&new).map(|it| (it, new))).transpose()?);
            let (version, has_moved) = (u64::from_be_bytes(cx.next_serial()), requests.len() > 1);
            requests.into_iter().try_for_each(|(foreign, request)| {
                let request = Versioned { version, has_moved, news: (key.clone(), request) };
                scope.out.emit(cx, Meta { key: Some(foreign), ..meta.clone() }, Some(request))
            })
        })
    }
}

fn latest_results<R: Data>(answers: &Stream<Versioned<Answer<R>>>, notes: Store) -> Stream<R> {
    answers.then(
        answers.node("drop stale").emitting(Emits::DerivedRows),
        move |cx, Event { meta, value }, scope| {
            let Some(answer) = value else { return Ok(()) };
            let row = notes.with_tail(Tag::Note, meta.key().unwrap_or_default(), b"");
            let known: Latest =
                notes.get(&cx.rows, &row)?.map(|(known, _)| known).unwrap_or_default();
            let mut latest = known.clone();
            let result = latest.hear(answer);
            if !latest.is_needed() {
                cx.rows.delete(&row)?;
            } else if latest != known {
                notes.put(&mut cx.rows, &row, &latest, meta.time)?;
            }
            result.map_or(Ok(()), |result| scope.out.emit(cx, meta, result))
        },
    )
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, VecDeque};

    use proptest::{collection::vec, option, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(2000))]
        /// Each shard keeps its own order, and they overtake each other at will.
        #[test]
        fn the_last_update_wins_in_any_order_and_leaves_nothing_behind(
            updates in vec(option::weighted(0.7, 0..3u8), 1..9),
            turns in vec(any::<usize>(), 40),
        ) {
            let (mut shards, mut from) = (BTreeMap::<Bytes, VecDeque<_>>::new(), None);
            for (version, update) in (1..).zip(&updates) {
                let to = update.map(|foreign| Bytes::from(vec![foreign]));
                let sent = requests(&Bytes::new(), from, to.clone().map(|to| (Some(to), version)));
                let has_moved = sent.len() > 1;
                for (shard, request) in sent {
                    let news = match request {
                        Request::Join(row) | Request::Alone(row) => Answer::Joined(row),
                        Request::Delete => Answer::Deleted,
                        Request::Leave => Answer::Left,
                    };
                    shards.entry(shard).or_default().push_back(Versioned { version, has_moved, news });
                }
                from = to;
            }
            let (mut latest, mut row) = (Latest::default(), None);
            for turn in turns {
                shards.retain(|_, answers| !answers.is_empty());
                let place = turn % shards.len().max(1);
                let Some(answer) = shards.values_mut().nth(place).and_then(VecDeque::pop_front) else { break };
                row = latest.hear(answer).unwrap_or(row);
                latest = Some(latest).filter(Latest::is_needed).unwrap_or_default();
            }
            prop_assert_eq!(row, from.as_ref().map(|_| updates.len() as u64));
            prop_assert_eq!(latest.is_needed(), from.is_some());
        }
    }
}
