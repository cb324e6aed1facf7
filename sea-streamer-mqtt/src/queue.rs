//! A consumer's sessions, as a queue.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use sea_streamer_types::{
    Error, ErrorKind, Message, Mode, Position, Result, Sequence, ShardId, StreamName,
    backend::{Cursor, Queue, Subscription, async_trait},
};
use tokio::{sync::oneshot, time::timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::{
    MqttVersion,
    broker::Broker,
    client::Identity,
    inbox::{Inbox, Kind},
    options::NAMES,
    session::{Session, Shared},
    topic, wrong,
};

/// Long enough to outlast a broken connection, and short enough that a dead consumer leaves little behind.
const REAL_TIME_EXPIRY: Duration = Duration::from_secs(300);
/// With a group, each is a connection.
const MOST_FILTERS: usize = 256;

pub(crate) struct Subscriber {
    broker: Arc<Broker>,
    kind: Kind,
    shared: Arc<Shared>,
    /// Those of each session.
    filters: Vec<Vec<String>>,
    tasks: Mutex<Vec<AbortOnDropHandle<Result<()>>>>,
    has_reported_outage: AtomicBool,
}

fn kind_of(broker: &Broker, subscription: &Subscription) -> Result<Kind> {
    let Subscription { mode, from, until, group, assign, streams, .. } = subscription;
    let (options, address) = (&broker.options, &broker.address);
    let is_now =
        *from == Position::Latest || *from == Position::Earliest && *mode != Mode::RealTime;
    if !is_now || until.is_some() {
        let message = "a broker keeps no history, so from= and until= cannot work; relay the topic into a \
                       log first, such as sqlite://events.db/readings, and read that";
        return Err(address.error(ErrorKind::Unsupported, message));
    }
    if assign.iter().flatten().any(|&shard| shard > 0) {
        return Err(wrong("a topic has only shard 0; remove assign="));
    }
    let lacks_key = |it: &&StreamName| {
        !it.ends_with('#') && options.key.is_some_and(|key| key.of(it).is_none())
    };
    if let Some(filter) = streams.iter().find(lacks_key) {
        return Err(wrong("key= names a level that the filter does not have").with_stream(filter));
    }
    match mode {
        Mode::Balanced if !options.shared => {
            let own = address.url().options().filter(|(name, _)| NAMES.contains(name));
            let message = format!(
                "a broker cannot share a group's messages without risk of losing some; for one instance, \
                 use {}/{}?{}group={group}&mode=resumable, or else accept the risk with shared=true",
                address.server(),
                Vec::from_iter(streams.iter().map(StreamName::as_str)).join(","),
                String::from_iter(own.map(|(name, value)| format!("{name}={value}&")))
            );
            Err(Error::new(ErrorKind::Unsupported, message))
        }
        Mode::Balanced if topic::has_wildcard(group) || group.contains('/') => {
            Err(wrong("the group of a shared subscription has no /, + or # in its name"))
        }
        Mode::Balanced if options.retain => {
            Err(wrong("a shared subscription gets no retained messages; remove retain=true"))
        }
        Mode::Balanced => Ok(Kind::Shared),
        _ if options.shared => Err(wrong("shared=true needs group=NAME, and no mode=")),
        Mode::RealTime if options.require_session => {
            Err(wrong("require_session=true needs group=NAME&mode=resumable"))
        }
        Mode::RealTime => Ok(Kind::RealTime),
        _ if options.qos == 0 => {
            Err(wrong("at qos=0 the broker keeps nothing for a group; remove qos=0, or group="))
        }
        _ if streams.len() > MOST_FILTERS => {
            Err(wrong(format!("a group reads up to {MOST_FILTERS} filters; use + or #")))
        }
        _ => Ok(Kind::Resumable),
    }
}

/// A group has a session for each filter, as it has a position for each stream in a log. So consumers of
/// different filters can share its name, and adding a filter leaves the others' messages where they are.
fn client_id(group: &str, filter: &str) -> String {
    format!("{group}-{:016x}", xxhash_rust::xxh3::xxh3_64(filter.as_bytes()))
}

fn sessions_of(
    broker: &Broker,
    kind: Kind,
    subscription: &Subscription,
) -> Vec<(Identity, Vec<StreamName>)> {
    let (options, streams) = (&broker.options, &subscription.streams);
    let seconds = |expiry: Duration| expiry.as_secs().try_into().unwrap_or(u32::MAX);
    let stored = |client_id| {
        let expiry = seconds(options.session_expiry.unwrap_or(Duration::MAX));
        Identity { client_id, resumes: true, expiry, publishes: false }
    };
    let transient = Identity::transient(options);
    let identity = match (kind, &options.client_id) {
        (Kind::Resumable, None) => {
            let of =
                |it: &StreamName| (stored(client_id(&subscription.group, it)), vec![it.clone()]);
            return streams.iter().map(of).collect();
        }
        (Kind::Resumable, Some(client_id)) => stored(client_id.clone()),
        (Kind::RealTime, _) if options.version == MqttVersion::V5 => Identity {
            expiry: seconds(options.session_expiry.unwrap_or(REAL_TIME_EXPIRY)),
            ..transient
        },
        // A dead member's stored session would go on taking its share of a shared subscription.
        _ => transient,
    };
    vec![(identity, streams.clone())]
}

impl Subscriber {
    pub(crate) async fn open(broker: &Arc<Broker>, subscription: &Subscription) -> Result<Self> {
        let kind = kind_of(broker, subscription)?;
        let sessions = sessions_of(broker, kind, subscription);
        let inbox = Mutex::new(Inbox::new(kind, broker.options.key, sessions.len()));
        let shared = Arc::new(Shared { inbox, changed: Default::default() });
        let filter = |stream: &StreamName| match kind {
            Kind::Shared => format!("$share/{}/{stream}", subscription.group),
            _ => stream.to_string(),
        };
        let (mut tasks, mut starts, mut filters) = (Vec::new(), Vec::new(), Vec::new());
        for (index, (identity, streams)) in sessions.into_iter().enumerate() {
            let (started, start) = oneshot::channel();
            filters.push(Vec::from_iter(streams.iter().map(filter)));
            let session = Session {
                broker: broker.clone(),
                shared: shared.clone(),
                filters: filters[index].clone(),
                started: Some(started),
                index,
                kind,
                identity,
                streams,
            };
            tasks.push(AbortOnDropHandle::new(tokio::spawn(session.run().in_current_span())));
            starts.push(start);
        }
        let hosts = broker.address.url().hosts().len() as u32;
        let patience = broker.options.connect_timeout * hosts + broker.options.response_timeout;
        for start in starts {
            timeout(patience, start).await.ok().and_then(Result::ok).ok_or_else(|| {
                broker
                    .address
                    .error(ErrorKind::Unavailable, "the broker did not confirm the subscription")
            })??;
        }
        Ok(Self {
            broker: broker.clone(),
            kind,
            shared,
            filters,
            tasks: Mutex::new(tasks),
            has_reported_outage: false.into(),
        })
    }

    fn unsubscribe_if_shared(&self, inbox: &mut Inbox) {
        for (session, filters) in inbox.sessions.iter_mut().zip(&self.filters) {
            if let Some(link) = session.link.as_ref().filter(|_| self.kind == Kind::Shared) {
                session.is_unsubscribed = false;
                link.requests.unsubscribe(filters);
            }
        }
    }

    /// Takes in what is still on its way to a shared subscription's member, so that it is counted as lost.
    async fn await_stragglers(&self, losses: &mut Vec<Error>) {
        let settled = |inbox: &mut Inbox| {
            losses.extend(inbox.take(usize::MAX).into_iter().filter_map(Result::err));
            self.has_ended(inbox).then_some(())
        };
        self.stop();
        self.shared.wait_for(settled).await;
    }

    /// A broker limits the messages in flight, so its answer to unsubscribing overtakes those that wait for
    /// acknowledgements to make room. A member therefore asks again, until no more come ahead of the answer.
    fn has_ended(&self, inbox: &mut Inbox) -> bool {
        if !inbox.is_stopped || self.kind != Kind::Shared || inbox.links().next().is_none() {
            return inbox.is_stopped;
        }
        if inbox.sessions.iter().any(|session| !session.is_unsubscribed)
            || inbox.links().any(|link| link.has_unsent_acks())
        {
            return false;
        }
        let Some(left) = inbox.round_trips_left.checked_sub(1) else { return true };
        inbox.round_trips_left = left;
        self.unsubscribe_if_shared(inbox);
        false
    }
}

#[async_trait]
impl Queue for Subscriber {
    async fn receive(
        &self,
        _: &[(ShardId, Option<Cursor>)],
        limit: usize,
    ) -> Result<Option<Vec<Result<Message>>>> {
        let outcome = |inbox: &mut Inbox| {
            let outage = inbox.sessions.iter().find_map(|session| session.outage.clone());
            // An answer without messages tells the consumer's health that an outage is over.
            let was_down = self.has_reported_outage.swap(false, Ordering::Relaxed);
            // The program may acknowledge only after the end, which the broker would then never reach.
            if self.kind == Kind::Shared && inbox.is_stopped && inbox.is_empty() {
                inbox.ack_early();
            }
            if !inbox.is_empty() {
                Some(Ok(Some(inbox.take(limit))))
            } else if let Some(failure) = &inbox.failure {
                Some(Err(failure.clone()))
            } else if self.has_ended(inbox) {
                Some(Ok(None))
            } else if let Some(outage) = outage {
                self.has_reported_outage.store(true, Ordering::Relaxed);
                Some(Err(outage))
            } else {
                was_down.then_some(Ok(Some(Vec::new())))
            }
        };
        self.shared.wait_for(outcome).await
    }

    fn stop(&self) {
        self.shared.update(|inbox| {
            if std::mem::replace(&mut inbox.is_stopped, true) {
                return;
            }
            inbox.drop_read_ahead();
            // What the broker has sent to a member goes to no other, so it is all handed out first.
            self.unsubscribe_if_shared(inbox);
        });
    }

    fn ack_now(&self, _: &ShardId, sequence: Sequence) {
        self.shared.inbox.lock().ack(sequence.parts().0);
    }

    async fn ack(&self, _: &[(ShardId, Sequence)]) -> Result<()> {
        let sent = |inbox: &mut Inbox| inbox.links().all(|it| !it.has_unsent_acks()).then_some(());
        // Under load there may always be some more on their way.
        _ = timeout(Duration::from_millis(100), self.shared.wait_for(sent)).await;
        Ok(())
    }

    async fn keep(&self, _: &[(ShardId, Sequence)]) -> Result<()> {
        self.shared.inbox.lock().warn_if_held_up();
        Ok(())
    }

    async fn leave(&self, _: &[ShardId]) -> Result<()> {
        let mut losses = Vec::new();
        if self.kind == Kind::Shared {
            _ = timeout(self.broker.options.response_timeout, self.await_stragglers(&mut losses))
                .await;
        }
        let (are_connected, unacknowledged) = self.shared.update(|inbox| {
            inbox.is_stopped = true;
            inbox.links().for_each(|link| link.requests.disconnect(self.kind == Kind::RealTime));
            losses.extend(inbox.take(usize::MAX).into_iter().filter_map(Result::err));
            let are_connected = Vec::from_iter(inbox.sessions.iter().map(|it| it.link.is_some()));
            (are_connected, inbox.unacknowledged())
        });
        let tasks = std::mem::take(&mut *self.tasks.lock());
        let mut closed = Ok(());
        for (task, _) in
            tasks.into_iter().zip(are_connected).filter(|(_, is_connected)| *is_connected)
        {
            let ended = timeout(self.broker.options.response_timeout, task).await;
            if self.kind == Kind::Resumable && !matches!(ended, Ok(Ok(Ok(())))) {
                let message =
                    "the broker did not confirm the last acknowledgements; messages may come again";
                closed = Err(self.broker.address.error(ErrorKind::OutcomeUnknown, message));
            }
        }
        if self.kind == Kind::Shared && unacknowledged > 0 {
            let message = format!(
                "at least {unacknowledged} message(s) of a shared subscription were not acknowledged, and go to no other member"
            );
            return Err(self.broker.address.error(ErrorKind::DataLoss, message));
        }
        losses.into_iter().next().map_or(closed, Err)
    }
}
