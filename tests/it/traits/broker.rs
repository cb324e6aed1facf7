//! A broker in memory, which implements the four traits and no other.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex},
};

use sea_streamer::{
    ConsumerOptions, Delivery, Message, ProducerOptions, Receipt, Record, Result, Sequence,
    ShardId, StreamName, Timestamp,
    backend::Address,
    shard_for_key,
    traits::{Adapter, Consumer, Producer, Streamer, async_trait},
};
use tokio::sync::Notify;

#[derive(Clone, Default)]
pub(crate) struct Broker(Arc<(Mutex<State>, Notify)>);

#[derive(Default)]
struct State {
    sent: u64,
    inboxes: Vec<Inbox>,
}

#[derive(Default)]
struct Inbox {
    streams: Vec<StreamName>,
    group: String,
    is_open: bool,
    waiting: VecDeque<Message>,
    unacked: BTreeMap<Sequence, Message>,
}

pub(crate) struct Publisher(Broker, ShardId);

pub(crate) struct Subscriber(Broker, usize);

impl Broker {
    pub(crate) fn adapted(self) -> Adapter<Self> {
        Adapter::new(Address::new("broker://".parse().unwrap(), 0, &[], |_| false).unwrap(), self)
    }

    fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        change(&mut self.0.0.lock().unwrap())
    }

    /// The payloads that the group has yet to acknowledge.
    pub(crate) fn owed(&self, group: &str) -> Vec<String> {
        self.with(|state| {
            let inboxes = state.inboxes.iter().filter(|inbox| inbox.group == group);
            let owed = inboxes.flat_map(|inbox| inbox.unacked.values().chain(&inbox.waiting));
            owed.map(|message| message.text().unwrap().to_owned()).collect()
        })
    }
}

#[async_trait]
impl Streamer for Broker {
    type Producer = Publisher;
    type Consumer = Subscriber;

    async fn open_producer(&self, stream: &str, _: ProducerOptions) -> Result<Publisher> {
        Ok(Publisher(self.clone(), ShardId::new(stream, 0)))
    }

    async fn open_consumer(
        &self,
        streams: &[&str],
        options: ConsumerOptions,
    ) -> Result<Subscriber> {
        let asked = options.for_streams(streams)?;
        let is_left =
            |inbox: &Inbox| !inbox.is_open && !inbox.group.is_empty() && inbox.group == asked.group;
        let place = self.with(|State { inboxes, .. }| {
            let place = inboxes.iter().position(is_left).unwrap_or_else(|| {
                let (streams, group) = (asked.streams.clone(), asked.group.clone());
                inboxes.push(Inbox { streams, group, ..Inbox::default() });
                inboxes.len() - 1
            });
            let inbox = &mut inboxes[place];
            inbox.is_open = true;
            let again = std::mem::take(&mut inbox.unacked).into_values().rev();
            again.for_each(|message| inbox.waiting.push_front(message));
            place
        });
        Ok(Subscriber(self.clone(), place))
    }
}

#[async_trait]
impl Producer for Publisher {
    async fn send_record(&self, record: Record) -> Result<Delivery> {
        let Self(broker, shard) = self;
        let sequence = broker.with(|state| {
            state.sent += 1;
            let message = Message::new(shard.clone(), state.sent.into(), Timestamp::now(), record);
            let mut groups = BTreeMap::<_, Vec<_>>::new();
            for (place, inbox) in state.inboxes.iter_mut().enumerate() {
                if inbox.streams.contains(shard.stream()) {
                    let alone = inbox.group.is_empty().then_some(place);
                    groups.entry((inbox.group.clone(), alone)).or_default().push(inbox);
                }
            }
            for mut members in groups.into_values() {
                let member = shard_for_key(message.key().unwrap_or_default(), members.len() as u32);
                members[member as usize].waiting.push_back(message.clone());
            }
            message.sequence()
        });
        broker.0.1.notify_waiters();
        let receipt = Receipt::new(shard.clone(), Some(sequence));
        Ok(Delivery::from_future(async { Ok(receipt) }))
    }

    async fn flush(&self) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl Consumer for Subscriber {
    type Message = Message;

    async fn receive(&self, max: usize) -> Result<Option<Vec<Message>>> {
        loop {
            let arrived = self.0.0.1.notified();
            let batch = self.0.with(|state| {
                let Inbox { waiting, unacked, .. } = &mut state.inboxes[self.1];
                let batch: Vec<_> = waiting.drain(..max.min(waiting.len())).collect();
                unacked.extend(batch.iter().map(|message| (message.sequence(), message.clone())));
                batch
            });
            if !batch.is_empty() {
                return Ok(Some(batch));
            }
            arrived.await;
        }
    }

    fn ack(&self, message: &Message) {
        self.0.with(|state| state.inboxes[self.1].unacked.remove(&message.sequence()));
    }

    async fn close(&self) -> Result<()> {
        self.0.with(|state| state.inboxes[self.1].is_open = false);
        Ok(())
    }
}
