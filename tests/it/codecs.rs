use std::{fmt::Debug, time::Duration};

use futures::FutureExt;
use sea_streamer::{codec::*, *};
use serde::{Deserialize, Serialize};

use crate::support::*;

#[derive(Clone, PartialEq, Serialize, Deserialize, prost::Message)]
struct Order {
    #[prost(string, tag = "1")]
    item: String,
    #[prost(int32, tag = "2")]
    quantity: i32,
}

fn tea() -> Order {
    Order { item: "tea".into(), quantity: 2 }
}

/// `wire` is what the format's specification makes of `value`.
fn check<T, C>(codec: C, value: T, wire: &[u8])
where
    T: Debug + PartialEq,
    C: Encoder<T> + Decoder<T> + Clone,
{
    with("memory://codecs", async |memory| {
        let stream = unique_name("stream");
        let producer = memory.writer(&stream).await.typed(codec.clone());
        producer.send_keyed("key", &value).await.unwrap();
        for record in [
            Record::tombstone(),
            Record::new([wire, b"\xff"].concat()),
            Record::new([b"\0\0\0\0\x07", wire].concat()),
        ] {
            producer.send(record).await.unwrap();
        }
        producer.close().await.unwrap();

        let mut consumer =
            memory.reader(&stream, ConsumerOptions::new().until(Until::End)).await.typed(codec);
        let good = consumer.next().await.unwrap().unwrap();
        assert_eq!(
            (good.value().unwrap(), good.payload(), good.key()),
            (Some(&value), Some(wire), Some(&b"key"[..]))
        );
        let rest = consumer.next_batch(9, Duration::MAX).await.unwrap().unwrap();
        assert_eq!(rest[0].value().unwrap(), None);
        let [damaged, framed] = [1, 2].map(|place| rest[place].value().unwrap_err().to_string());
        assert!(
            damaged.contains("message 2 of shard 0")
                && damaged.contains(&stream)
                && !damaged.contains("Registry"),
            "{damaged}"
        );
        assert!(framed.contains("Schema Registry"), "{framed}");
        consumer.ack(&rest[1]);
    });
}

#[test]
fn text() {
    check(Text, "thé".to_owned(), b"th\xc3\xa9");
}

#[test]
fn json() {
    check(Json, tea(), br#"{"item":"tea","quantity":2}"#);
}

#[test]
fn json_gives_back_every_float_exactly() {
    let mut random = fastrand::Rng::with_seed(754);
    let any = std::iter::repeat_with(|| f64::from_bits(random.u64(..)));
    let mut floats: Vec<_> = any.filter(|float| float.is_finite()).take(1000).collect();
    floats.extend((0..1000).map(|_| random.f64() * 1000.0));
    with("memory://codecs", async |memory| {
        let stream = unique_name("stream");
        let mut consumer = memory.reader(&stream, ConsumerOptions::new()).await.typed(Json);
        let producer = memory.writer(&stream).await.typed(Json);
        producer.send_value(&floats).await.unwrap();
        let message = soon(consumer.next()).await.unwrap().unwrap();
        let read: &Vec<f64> = message.value().unwrap().unwrap();
        let changed = floats.iter().zip(read).filter(|(sent, read)| sent != read).count();
        assert_eq!((read.len(), changed), (floats.len(), 0));
    });
}

#[test]
fn message_pack() {
    check(MessagePack, tea(), b"\x82\xa4item\xa3tea\xa8quantity\x02");
}

#[test]
fn protobuf() {
    check(Protobuf, tea(), b"\x0a\x03tea\x10\x02");
}

#[test]
fn avro() {
    let schema = r#"{"type": "record", "name": "Order",
                     "fields": [{"name": "item", "type": "string"}, {"name": "quantity", "type": "int"}]}"#;
    check(Avro::new(schema).unwrap(), tea(), b"\x06tea\x04");
    assert_eq!(Avro::new("{}").unwrap_err().kind(), ErrorKind::Config);
}

/// Waits, writes a header and reads the stream's name, as a registry's codec would.
struct Remote;

impl Encoder<u8> for Remote {
    async fn encode(&self, value: &u8, stream: &StreamName) -> Result<Record, BoxError> {
        Ok(Record::new(&[*value]).with_header("subject", stream.as_str()))
    }
}

impl Decoder<u8> for Remote {
    async fn decode(&self, payload: &Bytes, message: &Message) -> Result<u8, BoxError> {
        tokio::task::yield_now().await;
        assert_eq!(message.header("subject"), Some(message.stream().as_bytes()));
        Ok(payload[0])
    }
}

#[test]
fn an_asynchronous_codec_sees_stream_and_headers_and_can_be_cancelled() {
    with("memory://codecs", async |memory| {
        let stream = unique_name("stream");
        let mut consumer = memory.reader(&stream, ConsumerOptions::new()).await.typed(Remote);
        let producer = memory.writer(&stream).await.typed(Remote);
        for value in 0..20 {
            producer.send_value(&value).await.unwrap();
        }
        for value in 0..20 {
            assert!(consumer.next().now_or_never().is_none());
            assert_eq!(
                soon(consumer.next()).await.unwrap().unwrap().value().unwrap(),
                Some(&value)
            );
        }
    });
}
