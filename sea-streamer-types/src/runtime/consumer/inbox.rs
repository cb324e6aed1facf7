use std::collections::{BTreeMap, VecDeque};

use super::Event;
use crate::{Error, Message, backend::Cursor, model::ticket::Epoch, runtime::shards::reader::Step};

/// What an item without messages counts for, so that a flood of them fills the inbox too.
const NOTICE_BYTES: usize = 256;

pub(super) type Run = std::vec::IntoIter<Message>;

/// Orders an event, and takes it back if it has not been seen.
pub(super) type EventId = u64;

pub(super) enum Item {
    Messages(Epoch, Run),
    /// The shard's position moves here once everything before has been received.
    Jump(Epoch, Cursor, Option<Error>),
    Error(Error),
}

impl Item {
    pub(super) fn of(epoch: Epoch, step: Step) -> Self {
        match step {
            Step::Messages(messages) => Self::Messages(epoch, messages.into_iter()),
            Step::Jump(to) => Self::Jump(epoch, to, None),
            Step::Loss(to, _, error) => Self::Jump(epoch, to, Some(error)),
        }
    }

    fn epoch(&self) -> Option<Epoch> {
        match self {
            Self::Messages(epoch, _) | Self::Jump(epoch, ..) => Some(*epoch),
            Self::Error(_) => None,
        }
    }

    fn messages(&self) -> &[Message] {
        match self {
            Self::Messages(_, messages) => messages.as_slice(),
            _ => &[],
        }
    }

    /// Whether a batch ends here.
    pub(super) fn interrupts(&self) -> bool {
        !matches!(self, Self::Messages(..) | Self::Jump(_, _, None))
    }
}

/// What has been read and not yet received, in order.
#[derive(Default)]
pub(super) struct Inbox {
    /// Each with the bytes that it had on arrival, which a run holds until it is used up.
    items: VecDeque<(Item, usize)>,
    bytes: usize,
    messages: usize,
    interruptions: usize,
    /// These overtake the items, so that a revocation does not wait behind other shards' messages.
    pub(super) events: BTreeMap<EventId, Event>,
    last_event: EventId,
}

impl Inbox {
    pub(super) fn push(&mut self, item: Item) {
        let footprints = item.messages().iter().map(|message| message.content.footprint());
        let bytes = NOTICE_BYTES + footprints.sum::<usize>();
        self.bytes += bytes;
        self.messages += item.messages().len();
        self.interruptions += usize::from(item.interrupts());
        self.items.push_back((item, bytes));
    }

    pub(super) fn front(&self) -> Option<&Item> {
        self.items.front().map(|(item, _)| item)
    }

    pub(super) fn pop(&mut self) -> Option<Item> {
        let (item, bytes) = self.items.pop_front()?;
        self.forget(&item, bytes);
        Some(item)
    }

    /// Lets `take` remove messages from the run at the front, and returns how many it did.
    pub(super) fn take_messages(&mut self, take: impl FnOnce(&mut Run)) -> usize {
        let Some((Item::Messages(_, run), _)) = self.items.front_mut() else {
            return 0;
        };
        let before = run.len();
        take(run);
        let count = before - run.len();
        self.messages -= count;
        if run.len() == 0 {
            self.pop();
        }
        count
    }

    /// Returns whether the report of a loss was among what it dropped.
    pub(super) fn purge(&mut self, epoch: Epoch) -> bool {
        let interruptions = self.interruptions;
        for (item, bytes) in std::mem::take(&mut self.items) {
            match item.epoch() == Some(epoch) {
                true => self.forget(&item, bytes),
                false => self.items.push_back((item, bytes)),
            }
        }
        self.interruptions < interruptions
    }

    /// A loss that the program has not received, and that the group is past, so that nobody finds it again.
    pub(super) fn passed_loss(&self) -> Option<Error> {
        self.items.iter().find_map(|(item, _)| match item {
            Item::Error(error) if error.loss().is_some() => Some(error.clone()),
            _ => None,
        })
    }

    pub(super) fn push_event(&mut self, event: Event) -> EventId {
        self.last_event += 1;
        self.events.insert(self.last_event, event);
        self.last_event
    }

    fn forget(&mut self, item: &Item, bytes: usize) {
        self.bytes -= bytes;
        self.messages -= item.messages().len();
        self.interruptions -= usize::from(item.interrupts());
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn messages(&self) -> usize {
        self.messages
    }

    pub(super) fn is_interrupted(&self) -> bool {
        self.interruptions > 0 || !self.events.is_empty()
    }
}
