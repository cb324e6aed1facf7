//! The middle stage of a foreign-key join, where the rows meet.

use std::sync::Arc;

use sea_streamer_types::{Bytes, Result};

use super::versions::{Answer, FromLeft, Request, Versioned};
use crate::topology::{
    Data, Meta,
    attempt::Subject,
    context::Context,
    event::Event,
    graph::NodeId,
    program::Outlet,
    state::{Clock, RowKey, Store, Tag, after, beyond, split_tail},
    timers::AT_ONCE,
};

/// A right row's update is joined to so many left rows at once. Any more are joined by timers, over as
/// many commits as it takes.
const PAGE: usize = 256;

pub(super) type Joiner<V, W, R> = Arc<dyn Fn(V, Option<W>) -> Option<R> + Send + Sync>;

/// Has each right row, and as its members the left rows that refer to it.
pub(super) struct Index<V, W, R> {
    pub(super) node: NodeId,
    pub(super) store: Store,
    pub(super) join: Joiner<V, W, R>,
    pub(super) is_inner: bool,
    pub(super) out: Outlet<Versioned<Answer<R>>>,
}

impl<V: Data, W: Data, R: Data> Index<V, W, R> {
    fn answer(&self, left: V, right: Option<W>) -> Answer<R> {
        (self.join)(left, right).map_or(Answer::Unmatched, Answer::Joined)
    }

    pub(super) fn on_left(&self, cx: &mut Context, meta: Meta, request: FromLeft<V>) -> Result<()> {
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
        let meta = Meta { key: Some(key.clone()), time, ..meta };
        let say = |cx: &mut Context, news| {
            self.out.emit(cx, meta.clone(), Some(Versioned { version, has_moved, news }))
        };
        let has_answered = cx.attempt_part(self.pair(&key, &member), |cx| match request {
            Request::Join(left) | Request::Alone(left) => say(cx, self.answer(left, right)),
            Request::Delete => say(cx, Answer::Deleted),
            Request::Leave => say(cx, Answer::Left),
        })?;
        // The other half of the move waits for this one.
        if !has_answered && has_moved { say(cx, Answer::Left) } else { Ok(()) }
    }

    /// A pair that fails must not take the index's copy of a row back with it, because the table has that row.
    fn pair<'a>(&'a self, key: &'a [u8], member: &'a [u8]) -> Subject<'a> {
        Subject::Stored { what: "a result of", store: &self.store, key, row: member }
    }

    pub(super) fn on_right(&self, cx: &mut Context, Event { meta, value }: Event<W>) -> Result<()> {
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
        for (member, row) in &page {
            let pair = self.pair(split_tail(store.name_in(member)).1, member);
            cx.attempt_part(pair, |cx| self.rejoin(cx, &meta, member, row, value.clone()))?;
        }
        Ok(())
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
    pub(super) fn on_timer(&self, cx: &mut Context, name: &[u8]) -> Result<()> {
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
