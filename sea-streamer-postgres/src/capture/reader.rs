use std::{collections::HashMap, future::poll_fn, task::Poll};

use sea_streamer_types::{
    Result, Sequence, ShardId,
    backend::{Fetched, Reader, Want, async_trait},
};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{
    Captures,
    feed::{self, Item},
};
use crate::failure;

/// A task that reads one table ahead.
struct Feed {
    /// Where its next item goes on from.
    next: Sequence,
    items: mpsc::Receiver<Result<Item>>,
    _task: AbortOnDropHandle<()>,
}

pub(super) struct CaptureReader {
    captures: Captures,
    group: String,
    feeds: HashMap<ShardId, Feed>,
    /// Which table is asked first, so that none is starved.
    turn: usize,
}

impl CaptureReader {
    pub(super) fn new(captures: Captures, group: &str) -> Self {
        Self { captures, group: group.to_owned(), feeds: HashMap::new(), turn: 0 }
    }

    fn start(&self, want: &Want) -> Feed {
        let (captures, name) =
            (self.captures.clone(), self.captures.name_of(&self.group, want.shard.stream()));
        let ((sender, items), next) = (mpsc::channel(2), want.from.next);
        let feeding = async move {
            if let Err(error) = feed::run(&captures, &name, next, &sender).await {
                _ = sender.send(Err(error.with_stream(&name.table))).await;
            }
        };
        Feed { next, items, _task: AbortOnDropHandle::new(tokio::spawn(feeding.in_current_span())) }
    }
}

#[async_trait]
impl Reader for CaptureReader {
    async fn read(&mut self, wants: &[Want]) -> Result<Vec<Fetched>> {
        for want in wants {
            if self.feeds.get(&want.shard).is_none_or(|feed| feed.next != want.from.next) {
                self.feeds.insert(want.shard.clone(), self.start(want));
            }
        }
        self.turn = (self.turn + 1) % wants.len();
        let (index, item) = poll_fn(|cx| {
            for index in (self.turn..wants.len()).chain(0..self.turn) {
                if let Some(feed) = self.feeds.get_mut(&wants[index].shard)
                    && let Poll::Ready(item) = feed.items.poll_recv(cx)
                {
                    return Poll::Ready((
                        index,
                        item.unwrap_or_else(|| Err(failure::broken("the capture has ended"))),
                    ));
                }
            }
            Poll::Pending
        })
        .await;
        let shard = &wants[index].shard;
        let (next, fetched) = match item.inspect_err(|_| drop(self.feeds.remove(shard)))? {
            Item::Messages(messages) => (
                messages.last().map(|last| last.sequence().successor()),
                Fetched::Messages(index, messages),
            ),
            Item::Skipped(to) => (Some(to.next), Fetched::Skipped(index, to)),
            Item::Lost(to, error) => {
                self.feeds.remove(shard);
                (None, Fetched::Lost(index, to, error))
            }
        };
        if let Some((feed, next)) = self.feeds.get_mut(shard).zip(next) {
            feed.next = next;
        }
        Ok(vec![fetched])
    }
}
