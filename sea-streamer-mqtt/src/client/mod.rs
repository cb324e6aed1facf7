//! One connection, in either version of the protocol. Each version has a client crate of its own.
//!
//! The crates can reconnect and send again by themselves, but a connection here ends with its first
//! error: what to repeat, and what to report as lost, is decided above.

mod v3;
mod v5;

use std::{
    io,
    sync::{Arc, atomic::Ordering},
};

use futures::future::BoxFuture;
use sea_streamer_types::{Error, ErrorKind, Record, Result};

use crate::{
    MqttOptions, MqttVersion,
    socket::{Flow, Io, Socket},
};

/// Packets that are written with one system call, and read in one turn.
const BATCH: usize = 128;
/// The protocol's own limit. A broker would skip a message that is over a lower one, in silence.
pub(crate) const LARGEST_PACKET: usize = 268_435_455;

/// Who connects.
#[derive(Clone)]
pub(crate) struct Identity {
    pub(crate) client_id: String,
    /// Whether to take up the session that the broker has for this ID.
    pub(crate) resumes: bool,
    /// In seconds, how long the session outlasts the connection.
    pub(crate) expiry: u32,
    /// Whether it sends messages.
    pub(crate) publishes: bool,
}

impl Identity {
    /// With no session before or after the connection.
    pub(crate) fn transient(options: &MqttOptions) -> Self {
        // Every broker has to accept up to 23 letters and digits.
        let random = || format!("sea{:.20}", uuid::Uuid::new_v4().simple().to_string());
        Self {
            client_id: options.client_id.clone().unwrap_or_else(random),
            resumes: false,
            expiry: 0,
            publishes: false,
        }
    }
}

/// The broker's answer to connecting.
#[derive(Clone, Copy, Default)]
pub(crate) struct Accepted {
    pub(crate) has_session: bool,
    /// The session's expiry, if the broker has chosen another.
    pub(crate) expiry: Option<u32>,
    pub(crate) largest_packet: Option<u32>,
    pub(crate) highest_qos: Option<u8>,
    pub(crate) refuses_retain: bool,
}

/// What acknowledges one received message.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Ack {
    Qos1(u16),
    Qos2(u16),
}

pub(crate) struct Received {
    pub(crate) topic: String,
    pub(crate) record: Record,
    /// `None` at QoS 0.
    pub(crate) ack: Option<Ack>,
    pub(crate) is_retained: bool,
}

pub(crate) enum Event {
    Connected(Accepted),
    Message(Received),
    /// For each filter, the QoS that was granted or the reason that none was.
    Subscribed(Vec<Result<u32, String>>),
    Unsubscribed,
    AckSent,
    DisconnectSent,
    PingAnswered,
    Other,
}

/// The broker's answer to one message.
pub(crate) enum Answer {
    Accepted,
    /// Accepted and dropped, since nobody is subscribed.
    Unheard,
    Refused(Error),
    /// The connection has ended first.
    Unknown,
}

/// Queues packets for the event loop. A failure to do so is not reported here: it means that the
/// connection has ended, which the event loop tells.
pub(crate) trait Requests: Send + Sync {
    /// # Errors
    /// The message cannot be sent over this connection.
    fn publish(
        &self,
        topic: &str,
        record: &Record,
        largest_packet: usize,
    ) -> Result<BoxFuture<'static, Answer>>;

    fn subscribe(&self, filters: &[String]);

    fn unsubscribe(&self, filters: &[String]);

    fn ack(&self, ack: Ack);

    fn disconnect(&self, ends_session: bool);
}

/// The sending side of a connection.
pub(crate) struct Link {
    pub(crate) requests: Box<dyn Requests>,
    pub(crate) flow: Arc<Flow>,
}

impl Link {
    pub(crate) fn ack(&self, ack: Ack) {
        self.flow.unsent_acks.fetch_add(1, Ordering::SeqCst);
        self.requests.ack(ack);
    }

    pub(crate) fn has_unsent_acks(&self) -> bool {
        self.flow.unsent_acks.load(Ordering::SeqCst) > 0
    }
}

enum EventLoop {
    V3(Box<rumqttc_v4::EventLoop>),
    V5(Box<rumqttc_v5::EventLoop>),
}

pub(crate) struct Connection {
    pub(crate) link: Arc<Link>,
    pub(crate) accepted: Accepted,
    events: EventLoop,
}

impl Connection {
    pub(crate) async fn open(
        stream: Box<dyn Io>,
        options: &MqttOptions,
        identity: &Identity,
        password: Option<String>,
    ) -> Result<Self> {
        let flow = Arc::new(Flow::default());
        let socket = Socket::new(stream, flow.clone());
        let (requests, events) = match options.version {
            MqttVersion::V3_1_1 => v3::client(socket, options, identity, password)?,
            MqttVersion::V5 => v5::client(socket, options, identity, password)?,
        };
        let link = Arc::new(Link { requests, flow });
        let mut connection = Self { link, accepted: Accepted::default(), events };
        loop {
            if let Event::Connected(accepted) = connection.next().await? {
                return Ok(Self { accepted, ..connection });
            }
        }
    }

    /// Sends what is queued, and reads. If this is cancelled or fails, drop the connection.
    pub(crate) async fn next(&mut self) -> Result<Event> {
        let event = match &mut self.events {
            EventLoop::V3(events) => v3::next(events).await?,
            EventLoop::V5(events) => v5::next(events).await?,
        };
        if matches!(event, Event::AckSent) {
            let one_less = |count: usize| count.checked_sub(1);
            _ = self.link.flow.unsent_acks.fetch_update(
                Ordering::SeqCst,
                Ordering::SeqCst,
                one_less,
            );
        }
        // While nothing is read, the answer to a ping is not either, and that must not pass for a dead broker.
        if self.link.flow.is_paused() && !matches!(event, Event::PingAnswered) {
            match &mut self.events {
                EventLoop::V3(events) => v3::excuse_ping(events),
                EventLoop::V5(events) => v5::excuse_ping(events),
            }
        }
        Ok(event)
    }

    /// After [`Event::DisconnectSent`], waits until the broker has read everything.
    pub(crate) async fn await_close(self) -> Result<()> {
        drop(self.events);
        self.link.flow.await_close().await.map_err(|cause| broken(&cause))
    }

    /// For a connection with nothing under way.
    pub(crate) async fn close(mut self) {
        self.link.requests.disconnect(false);
        while self.next().await.is_ok_and(|event| !matches!(event, Event::DisconnectSent)) {}
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Unavailable, "the broker closed the connection")
}

fn silent() -> Error {
    Error::new(ErrorKind::Unavailable, "the broker does not answer")
}

fn broken(cause: &io::Error) -> Error {
    let error = Error::new(ErrorKind::Unavailable, "the connection to the broker broke");
    sea_streamer_net::tls::refusal(cause).unwrap_or(error).with_source(cause.to_string())
}

fn garbled(cause: impl ToString) -> Error {
    let message =
        "the server broke the rules of MQTT; check the port, version=, and mqtt:// or mqtts://";
    Error::new(ErrorKind::Backend, message).with_source(cause.to_string())
}

fn unauthorized() -> Error {
    let message = "the broker refused the user, the password or the client ID";
    Error::new(ErrorKind::Unauthorized, message)
}

fn bad_client_id() -> Error {
    Error::new(ErrorKind::Config, "the broker refused the client ID; give another as client_id=")
}

fn too_large(size: usize, limit: usize) -> Error {
    let message = format!("a packet of {size} bytes is over the broker's limit of {limit}");
    Error::new(ErrorKind::TooLarge, message)
}
