//! MQTT 3.1.1, whose packets say that they are of version 4.

use futures::{FutureExt, future::BoxFuture};
use rumqttc_v4::{
    self as mqtt, AsyncClient, ConnectReturnCode as Code, ConnectionError, ManualAck, Outgoing,
    Packet, PublishOptions, QoS, StateError, SubscribeFilterInput, SubscribeReasonCode,
};
use sea_streamer_types::{Error, ErrorKind, Record, Result};

use super::*;
use crate::wrong;

/// A broker cannot tell its limit in this version. Mosquitto's is 20, and it drops what is over that.
const MOST_IN_FLIGHT_AT_QOS_2: u16 = 20;

struct Client {
    client: AsyncClient,
    qos: QoS,
    retain: bool,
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
        .set_keep_alive(options.keep_alive.as_secs().try_into().unwrap_or(u16::MAX))
        .set_clean_session(!identity.resumes)
        .set_max_packet_size(LARGEST_PACKET, LARGEST_PACKET)
        .set_ack_mode(mqtt::AckMode::Manual)
        .set_max_request_batch(BATCH)
        .set_read_batch_size(BATCH);
    if options.qos == 2 {
        settings.set_inflight(MOST_IN_FLIGHT_AT_QOS_2);
    }
    match (&options.credentials.user, password) {
        (Some(user), Some(password)) => _ = settings.set_credentials(user, password),
        (Some(user), None) => _ = settings.set_username(user),
        (None, _) => {}
    }
    // The producer's buffer bounds the publications in this queue, and the broker's window the acknowledgements.
    let (client, mut events) = (AsyncClient::builder(settings).unbounded().try_build())
        .map_err(|cause| wrong("cannot set up the client").with_source(cause.to_string()))?;
    // It also limits each write.
    let timeout = options.connect_timeout.max(options.response_timeout);
    events.network_options.set_connection_timeout(timeout.as_secs() + 1);
    let qos = mqtt::qos(options.qos as u8).unwrap_or(QoS::AtLeastOnce);
    Ok((Box::new(Client { client, qos, retain: options.retain }), EventLoop::V3(Box::new(events))))
}

impl Requests for Client {
    fn publish(
        &self,
        topic: &str,
        record: &Record,
        largest_packet: usize,
    ) -> Result<BoxFuture<'static, Answer>> {
        let payload = record.payload().unwrap_or_default();
        // The fixed header, the topic's length and the packet identifier take up to 9 bytes.
        let size = 9 + topic.len() + payload.len();
        if size > largest_packet {
            return Err(too_large(size, largest_packet));
        }
        let options = PublishOptions::new(self.qos).retain(self.retain);
        let notice = self.client.try_publish_tracked(topic, payload, options);
        Ok(async move {
            let Ok(notice) = notice else { return Answer::Unknown };
            notice.wait_async().await.map_or(Answer::Unknown, |_| Answer::Accepted)
        }
        .boxed())
    }

    fn subscribe(&self, filters: &[String]) {
        let filters = filters.iter().map(|filter| SubscribeFilterInput::new(filter, self.qos));
        _ = self.client.try_subscribe_many(filters);
    }

    fn unsubscribe(&self, filters: &[String]) {
        _ = self.client.try_unsubscribe_many(filters.to_vec());
    }

    fn ack(&self, ack: Ack) {
        _ = self.client.try_manual_ack(match ack {
            Ack::Qos1(id) => ManualAck::PubAck(mqtt::PubAck::new(id)),
            Ack::Qos2(id) => ManualAck::PubRec(mqtt::PubRec::new(id)),
        });
    }

    fn disconnect(&self, _: bool) {
        _ = self.client.try_disconnect();
    }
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
            record: Record::new(message.payload),
        }),
        mqtt::Event::Incoming(Packet::ConnAck(answer)) => Event::Connected(Accepted {
            has_session: answer.session_present,
            ..Accepted::default()
        }),
        mqtt::Event::Incoming(Packet::SubAck(answer)) => {
            let granted = |code| match code {
                SubscribeReasonCode::Success(qos) => Ok(qos as u32),
                SubscribeReasonCode::Failure => Err("it gave no reason".to_owned()),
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
        ConnectionError::NetworkTimeout
        | ConnectionError::FlushTimeout
        | ConnectionError::MqttState(StateError::AwaitPingResp) => silent(),
        ConnectionError::MqttState(StateError::ConnectionAborted) => closed(),
        ConnectionError::ConnectionRefused(Code::BadUserNamePassword | Code::NotAuthorized) => {
            unauthorized()
        }
        ConnectionError::ConnectionRefused(Code::BadClientId) => bad_client_id(),
        ConnectionError::ConnectionRefused(Code::RefusedProtocolVersion) => {
            wrong("the broker does not speak MQTT 3.1.1; remove version=")
        }
        ConnectionError::ConnectionRefused(_) => {
            Error::new(ErrorKind::Unavailable, "the broker takes no connection now")
        }
        ConnectionError::NotConnAck(_) => garbled("its first packet was not CONNACK"),
        error => garbled(error),
    }
}
