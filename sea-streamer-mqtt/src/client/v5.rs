//! MQTT 5.

use std::pin::Pin;

use futures::{FutureExt, future::BoxFuture};
use rumqttc_v5::{
    self as mqtt, AsyncClient, ConnectReturnCode as Code, ConnectionError, DisconnectProperties,
    DisconnectReasonCode as Reason, ManualAck, Outgoing, Packet, PersistedSession, PubAckReason,
    PublishOptions, PublishResult, QoS, RetainForwardRule, SessionStoreError, SessionStoreKey,
    StateError, SubscribeFilterInput, SubscribeReasonCode,
};
use sea_streamer_types::{Error, ErrorKind, Record, Result};

use super::*;
use crate::{properties, wrong};

/// The client sets aside room for every message that it may have in flight, which by default is 15 MiB.
const FEWEST_IN_FLIGHT: u16 = 1;

struct Client {
    client: AsyncClient,
    qos: QoS,
    retain: bool,
    payload_only: bool,
}

pub(super) fn client(
    socket: Socket,
    options: &MqttOptions,
    identity: &Identity,
    password: Option<String>,
) -> Result<(Box<dyn Requests>, EventLoop)> {
    let mut settings = mqtt::MqttOptions::new(&identity.client_id, mqtt::Broker::tcp("broker", 1));
    settings
        .set_socket_connector(socket.into_connector())
        .set_connect_timeout(options.connect_timeout)
        .set_keep_alive(options.keep_alive.as_secs().try_into().unwrap_or(u16::MAX))
        .set_clean_start(!identity.resumes)
        .set_session_expiry_interval(Some(identity.expiry))
        .set_receive_maximum(Some(u16::MAX))
        .set_unlimited_incoming_packet_size()
        .set_ack_mode(mqtt::AckMode::Manual)
        .set_max_request_batch(BATCH)
        .set_read_batch_size(BATCH);
    if !identity.publishes {
        settings.set_outgoing_inflight_upper_limit(FEWEST_IN_FLIGHT);
    }
    if identity.resumes {
        settings.set_session_store(NothingInFlight(identity.clone()));
    }
    match (&options.credentials.user, password) {
        (Some(user), Some(password)) => _ = settings.set_credentials(user, password),
        (Some(user), None) => _ = settings.set_username(user),
        (None, Some(password)) => _ = settings.set_password(password),
        (None, None) => {}
    }
    // The producer's buffer bounds the publications in this queue, and the broker's window the acknowledgements.
    let (client, events) = (AsyncClient::builder(settings).unbounded().try_build())
        .map_err(|cause| wrong("cannot set up the client").with_source(cause.to_string()))?;
    let qos = mqtt::qos(options.qos as u8).unwrap_or(QoS::AtLeastOnce);
    let client = Client { client, qos, retain: options.retain, payload_only: options.payload_only };
    Ok((Box::new(client), EventLoop::V5(Box::new(events))))
}

/// The client resumes a session only if it has its own half. A consumer sends no messages, so that half is
/// always empty.
struct NothingInFlight(Identity);

impl std::fmt::Debug for NothingInFlight {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("NothingInFlight")
    }
}

type Stored<'a, T> = Pin<Box<dyn Future<Output = Result<T, SessionStoreError>> + Send + 'a>>;

impl mqtt::SessionStore for NothingInFlight {
    fn load<'a>(&'a self, _: &'a SessionStoreKey) -> Stored<'a, Option<PersistedSession>> {
        Box::pin(std::future::ready(Ok(Some(PersistedSession {
            format_version: 1,
            client_id: self.0.client_id.clone(),
            clean_start: false,
            session_expiry_interval: Some(self.0.expiry),
            outgoing_inflight_upper_limit: Some(FEWEST_IN_FLIGHT),
            ack_mode: mqtt::PersistedAckMode::Manual,
            last_pkid: 0,
            last_puback: 0,
            replay: Vec::new(),
            incoming_qos2: Vec::new(),
        }))))
    }

    fn save<'a>(&'a self, _: &'a SessionStoreKey, _: &'a PersistedSession) -> Stored<'a, ()> {
        Box::pin(async { Ok(()) })
    }

    fn clear<'a>(&'a self, _: &'a SessionStoreKey) -> Stored<'a, ()> {
        Box::pin(async { Ok(()) })
    }
}

impl Requests for Client {
    fn publish(
        &self,
        topic: &str,
        record: &Record,
        largest_packet: usize,
    ) -> Result<BoxFuture<'static, Answer>> {
        let properties = if self.payload_only { None } else { properties::of(record)? };
        let payload = bytes::Bytes::copy_from_slice(record.payload().unwrap_or_default());
        let mut packet = mqtt::Publish::new(topic, self.qos, payload, properties);
        // Only a packet that has an identifier is measured with it.
        packet.pkid = 1;
        if packet.size() > largest_packet {
            return Err(too_large(packet.size(), largest_packet));
        }
        let options = PublishOptions::new(self.qos).retain(self.retain);
        let options = packet.properties.into_iter().fold(options, PublishOptions::properties);
        let notice = self.client.try_publish_tracked(topic, packet.payload, options);
        Ok(async move {
            let Ok(notice) = notice else { return Answer::Unknown };
            notice.wait_async().await.map_or(Answer::Unknown, answer)
        }
        .boxed())
    }

    fn subscribe(&self, filters: &[String]) {
        let rule =
            if self.retain { RetainForwardRule::OnNewSubscribe } else { RetainForwardRule::Never };
        let filter =
            |filter| SubscribeFilterInput::new(filter, self.qos).retain_forward_rule(rule.clone());
        _ = self.client.try_subscribe_many(filters.iter().map(filter));
    }

    fn unsubscribe(&self, filters: &[String]) {
        _ = self.client.try_unsubscribe_many(filters.to_vec());
    }

    fn ack(&self, ack: Ack) {
        _ = self.client.try_manual_ack(match ack {
            Ack::Qos1(id) => ManualAck::PubAck(mqtt::PubAck::new(id, None)),
            Ack::Qos2(id) => ManualAck::PubRec(mqtt::PubRec::new(id, None)),
        });
    }

    fn disconnect(&self, ends_session: bool) {
        let properties = DisconnectProperties {
            session_expiry_interval: ends_session.then_some(0),
            reason_string: None,
            user_properties: Vec::new(),
            server_reference: None,
        };
        _ = self.client.try_disconnect_with_properties(Reason::NormalDisconnection, properties);
    }
}

fn answer(result: PublishResult) -> Answer {
    let (code, reason) = match result {
        PublishResult::Qos1(ack) if ack.reason != PubAckReason::Success => {
            (ack.reason as u8, format!("{:?}", ack.reason))
        }
        PublishResult::Qos2PubRecRejected(it) => (it.reason as u8, format!("{:?}", it.reason)),
        _ => return Answer::Accepted,
    };
    let kind = match code {
        ..0x80 => return Answer::Unheard,
        _ if code == PubAckReason::NotAuthorized as u8 => ErrorKind::Unauthorized,
        _ if code == PubAckReason::PayloadFormatInvalid as u8 => ErrorKind::InvalidData,
        _ => ErrorKind::Backend,
    };
    let error = Error::new(kind, "the broker refused the message").with_source(reason);
    Answer::Refused(error.with_bad_record(kind == ErrorKind::InvalidData))
}

pub(super) async fn next(events: &mut mqtt::EventLoop) -> Result<Event> {
    Ok(match events.poll().await.map_err(failure)? {
        mqtt::Event::Incoming(Packet::Publish(message)) => Event::Message(Received {
            topic: String::from_utf8_lossy(&message.topic).into_owned(),
            ack: match message.qos {
                QoS::AtMostOnce => None,
                QoS::AtLeastOnce => Some(Ack::Qos1(message.pkid)),
                QoS::ExactlyOnce => Some(Ack::Qos2(message.pkid)),
            },
            is_retained: message.retain,
            record: properties::to_record(message.payload, message.properties),
        }),
        mqtt::Event::Incoming(Packet::ConnAck(answer)) => {
            // With a store, the client would take a snapshot of its state for each packet.
            events.options.clear_session_store();
            let told = answer.properties.as_ref();
            Event::Connected(Accepted {
                has_session: answer.session_present,
                expiry: told.and_then(|it| it.session_expiry_interval),
                largest_packet: told.and_then(|it| it.max_packet_size),
                highest_qos: told.and_then(|it| it.max_qos),
                refuses_retain: told.is_some_and(|it| it.retain_available == Some(0)),
            })
        }
        mqtt::Event::Incoming(Packet::SubAck(answer)) => {
            let granted = |code| match code {
                SubscribeReasonCode::Success(qos) => Ok(qos as u32),
                refusal => Err(format!("{refusal:?}")),
            };
            Event::Subscribed(answer.return_codes.into_iter().map(granted).collect())
        }
        mqtt::Event::Incoming(Packet::UnsubAck(_)) => Event::Unsubscribed,
        mqtt::Event::Incoming(Packet::PingResp) => Event::PingAnswered,
        mqtt::Event::Outgoing(Outgoing::PubAck(_) | Outgoing::PubRec(_)) => Event::AckSent,
        mqtt::Event::Outgoing(Outgoing::Disconnect) => Event::DisconnectSent,
        _ => Event::Other,
    })
}

pub(super) fn excuse_ping(events: &mut mqtt::EventLoop) {
    _ = events.state.handle_incoming_packet(Packet::PingResp);
}

fn failure(error: ConnectionError) -> Error {
    match error {
        ConnectionError::Io(cause)
        | ConnectionError::MqttState(
            StateError::Io(cause) | StateError::Deserialization(mqtt::Error::Io(cause)),
        ) => broken(&cause),
        ConnectionError::Timeout(_) | ConnectionError::MqttState(StateError::AwaitPingResp) => {
            silent()
        }
        ConnectionError::MqttState(StateError::ConnectionAborted) => closed(),
        ConnectionError::ConnectionRefused(code) => refusal(code),
        ConnectionError::MqttState(StateError::ServerDisconnect { reason_code, .. }) => {
            dismissal(reason_code)
        }
        ConnectionError::NotConnAck(_) => garbled("its first packet was not CONNACK"),
        error => garbled(error),
    }
}

fn refusal(code: Code) -> Error {
    let refused = |kind| Error::new(kind, "the broker refused the connection");
    let error = match code {
        Code::BadUserNamePassword | Code::NotAuthorized | Code::Banned => unauthorized(),
        Code::BadClientId | Code::ClientIdentifierNotValid => bad_client_id(),
        Code::RefusedProtocolVersion | Code::UnsupportedProtocolVersion => {
            wrong("the broker does not speak MQTT 5; add version=3.1.1")
        }
        Code::ServiceUnavailable
        | Code::ServerUnavailable
        | Code::ServerBusy
        | Code::QuotaExceeded
        | Code::ConnectionRateExceeded
        | Code::UseAnotherServer
        | Code::UnspecifiedError => refused(ErrorKind::Unavailable),
        _ => refused(ErrorKind::Backend),
    };
    error.with_source(format!("{code:?}"))
}

fn dismissal(reason: Reason) -> Error {
    let kind = match reason {
        Reason::SessionTakenOver => {
            return Error::new(
                ErrorKind::Fenced,
                "another client has connected with this client ID",
            );
        }
        Reason::PacketTooLarge => ErrorKind::TooLarge,
        Reason::MalformedPacket
        | Reason::ProtocolError
        | Reason::TopicFilterInvalid
        | Reason::TopicNameInvalid
        | Reason::PayloadFormatInvalid
        | Reason::RetainNotSupported
        | Reason::QoSNotSupported
        | Reason::SharedSubscriptionNotSupported
        | Reason::WildcardSubscriptionsNotSupported => ErrorKind::Backend,
        Reason::NotAuthorized => ErrorKind::Unauthorized,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, "the broker ended the connection").with_source(format!("{reason:?}"))
}
