//! The task that keeps one session connected and subscribed.

use std::{sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use parking_lot::Mutex;
use sea_streamer_types::{Error, ErrorKind, Result, StreamName};
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, sleep},
};

use crate::{
    MqttVersion,
    broker::Broker,
    client::{Connection, Event, Identity},
    inbox::{Inbox, Kind},
};

/// Many brokers evict a client without saying why. So many connections in a row that end within
/// [`BRIEF`], while the broker stays up, are taken for that.
const EVICTIONS: u32 = 5;
const BRIEF: Duration = Duration::from_secs(5);

/// What a consumer shares with its sessions.
pub(crate) struct Shared {
    pub(crate) inbox: Mutex<Inbox>,
    pub(crate) changed: Notify,
}

impl Shared {
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut Inbox) -> T) -> T {
        let result = change(&mut self.inbox.lock());
        self.changed.notify_waiters();
        result
    }

    pub(crate) async fn wait_for<T>(&self, mut find: impl FnMut(&mut Inbox) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = find(&mut self.inbox.lock()) {
                return found;
            }
            changed.await;
        }
    }
}

pub(crate) struct Session {
    pub(crate) broker: Arc<Broker>,
    pub(crate) shared: Arc<Shared>,
    /// Its place among the consumer's.
    pub(crate) index: usize,
    pub(crate) kind: Kind,
    pub(crate) identity: Identity,
    pub(crate) streams: Vec<StreamName>,
    /// As the broker is given them.
    pub(crate) filters: Vec<String>,
    /// Told once no later message can be missed.
    pub(crate) started: Option<oneshot::Sender<Result<()>>>,
}

impl Session {
    /// Returns when it has been told to disconnect, or has failed for good.
    pub(crate) async fn run(mut self) -> Result<()> {
        let Err(error) = self.stay_connected().await else { return Ok(()) };
        let error = self.broker.signed(error).with_stream(&self.streams[0]);
        match self.started.take() {
            Some(started) => _ = started.send(Err(error.clone())),
            None => self.shared.update(|inbox| {
                inbox.failure.get_or_insert_with(|| error.clone());
                inbox.drop_read_ahead();
            }),
        }
        Err(error)
    }

    async fn stay_connected(&mut self) -> Result<()> {
        let mut connection = self.broker.connect(&self.identity).await?;
        self.check_start(&connection)?;
        self.identity.resumes |=
            self.kind == Kind::RealTime && self.broker.options.version == MqttVersion::V5;
        let mut evictions = 0;
        loop {
            let (link, connected) = (connection.link.clone(), Instant::now());
            let ended = self.serve(&mut connection).await;
            self.shared.update(|inbox| {
                inbox.sessions[self.index].link = None;
                inbox.forget(&link);
            });
            let error = match ended {
                Ok(()) => return connection.await_close().await,
                Err(error) if error.kind() == ErrorKind::Fenced => return Err(self.evicted()),
                Err(error) if !error.is_retryable() || self.started.is_some() => return Err(error),
                Err(error) => error,
            };
            drop((connection, link));
            evictions = if connected.elapsed() < BRIEF { evictions + 1 } else { 1 };
            let has_known_id =
                self.kind == Kind::Resumable || self.broker.options.client_id.is_some();
            if evictions >= EVICTIONS && has_known_id {
                return Err(self.evicted());
            }
            let was_down;
            (connection, was_down) = self.reconnect(error).await?;
            if was_down {
                evictions = 0;
            }
            self.check_resumption(&connection);
        }
    }

    /// Also tells whether an attempt has failed.
    async fn reconnect(&self, mut error: Error) -> Result<(Connection, bool)> {
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(50))
            .with_max_delay(Duration::from_secs(2))
            .with_jitter()
            .without_max_times();
        for (attempt, pause) in pauses.build().enumerate() {
            let outage = self.broker.signed(error);
            self.shared.update(|inbox| inbox.sessions[self.index].outage = Some(outage));
            sleep(pause).await;
            error = match self.broker.connect(&self.identity).await {
                Err(error) if error.is_retryable() => error,
                result => return result.map(|connection| (connection, attempt > 0)),
            };
        }
        Err(error)
    }

    fn evicted(&self) -> Error {
        let message = format!(
            "another client has taken over the session {:?}, or the connection keeps being cut; a session \
             serves one instance at a time",
            self.identity.client_id
        );
        Error::new(ErrorKind::Fenced, message)
    }

    fn check_start(&self, connection: &Connection) -> Result<()> {
        if self.kind != Kind::Resumable {
            return Ok(());
        }
        let (id, accepted) = (&self.identity.client_id, connection.accepted);
        match accepted.expiry.filter(|&expiry| expiry < self.identity.expiry) {
            Some(0) => {
                let message =
                    "the broker keeps no sessions, so a group cannot resume; remove group=";
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            Some(seconds) => {
                tracing::warn!("the broker keeps the session {id:?} for only {seconds} s")
            }
            None => {}
        }
        if !accepted.has_session && self.broker.options.require_session {
            self.report_loss("the broker has lost this group's session, with any messages in it");
        } else if !accepted.has_session {
            tracing::warn!(
                "the broker has no session {id:?}, so {:?} is read from now on; if this group has run \
                 before, messages are lost, which require_session=true would report",
                self.streams[0]
            );
        }
        Ok(())
    }

    fn check_resumption(&self, connection: &Connection) {
        if !connection.accepted.has_session {
            self.report_loss(
                "the session ended with the connection, and so did any messages for it",
            );
        } else if self.broker.options.qos == 0 {
            self.report_loss("the connection broke, and at qos=0 nothing is kept meanwhile");
        }
    }

    fn report_loss(&self, what: &str) {
        let message = format!("{what}; reading goes on with new messages");
        let loss = self.broker.address.error(ErrorKind::DataLoss, message);
        self.shared.update(|inbox| inbox.report(loss.with_stream(&self.streams[0])));
    }

    async fn serve(&mut self, connection: &mut Connection) -> Result<()> {
        let (link, options) = (connection.link.clone(), &self.broker.options);
        // In 3.1.1, subscribing again would bring the retained messages again.
        let is_subscribed = options.retain
            && options.version == MqttVersion::V3_1_1
            && connection.accepted.has_session
            && self.started.is_none();
        self.shared.update(|inbox| {
            link.flow.set_paused(inbox.is_full);
            let status = &mut inbox.sessions[self.index];
            (status.link, status.outage) = (Some(link.clone()), None);
            // A session that is present may still lack its subscription, after a crash in between.
            if inbox.is_stopped {
                status.is_unsubscribed = true;
            } else if !is_subscribed {
                link.requests.subscribe(&self.filters);
            }
        });
        loop {
            match connection.next().await? {
                Event::Message(received) => {
                    let is_wanted = !received.is_retained || self.broker.options.retain;
                    let mut inbox = self.shared.inbox.lock();
                    let was_empty = inbox.is_empty();
                    inbox.accept(&link, received, is_wanted);
                    if was_empty {
                        self.shared.changed.notify_waiters();
                    }
                }
                Event::Subscribed(granted) => {
                    self.check_grants(granted)?;
                    self.tell_started();
                }
                Event::Unsubscribed => {
                    self.shared.update(|inbox| inbox.sessions[self.index].is_unsubscribed = true);
                }
                Event::AckSent if !link.has_unsent_acks() => self.shared.changed.notify_waiters(),
                Event::DisconnectSent => return Ok(()),
                _ => {}
            }
            // The answer to subscribing may be behind a backlog, which nobody reads before the start.
            if self.started.is_some() && link.flow.is_paused() && connection.accepted.has_session {
                self.tell_started();
            }
        }
    }

    fn tell_started(&mut self) {
        self.started.take().map(|started| started.send(Ok(())));
    }

    fn check_grants(&self, granted: Vec<Result<u32, String>>) -> Result<()> {
        let wanted = self.broker.options.qos.min(1);
        for (stream, granted) in self.streams.iter().zip(granted) {
            match granted {
                Ok(qos) if qos >= wanted => {}
                Ok(_) => {
                    let message = format!(
                        "the broker grants only QoS 0 for {stream:?}, which can lose messages; add qos=0"
                    );
                    return Err(Error::new(ErrorKind::Unsupported, message));
                }
                Err(reason) => {
                    let message = format!("the broker refused the subscription to {stream:?}");
                    return Err(Error::new(ErrorKind::Unauthorized, message).with_source(reason));
                }
            }
        }
        Ok(())
    }
}
