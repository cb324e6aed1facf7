//! The codecs against the real registry, and against Confluent's Python client.

use sea_streamer::{codec::*, schema_registry::*, topology::*, *};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{ask_registry, python, registry_url, schema_path, turn_to_register};
use crate::support::*;

/// More than a double holds exactly.
const BIG: i64 = (1 << 53) + 1;

#[derive(Clone, PartialEq, Serialize, Deserialize, prost::Message)]
struct Item {
    #[prost(string, tag = "1")]
    name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Order {
    id: i64,
    item: Item,
    note: Option<String>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename = "Order")]
struct OldOrder {
    id: i64,
    item: Item,
}

fn order(id: i64, note: Option<&str>) -> Order {
    Order { id, item: Item { name: "thé".into() }, note: note.map(str::to_owned) }
}

async fn codec(registry: &SchemaRegistry, version: u8, ending: &str) -> SchemaCodec {
    let (make, name): (fn(String) -> Schema, _) = match ending {
        "avsc" => (Schema::avro, "shop.Item"),
        "json" => (Schema::json, "item.json"),
        _ => (Schema::protobuf, "item.proto"),
    };
    let schema = |stem: &str| {
        make(std::fs::read_to_string(schema_path(&format!("{stem}.{ending}"))).unwrap())
    };
    let subject = format!("item.{ending}");
    let item = registry.register(&subject, &schema("item")).await.unwrap();
    let codec =
        registry.codec().schema(schema(&format!("order{version}")).reference(name, subject, item));
    if ending == "proto" { codec.record("Till.Order") } else { codec }
}

fn each_reads_what_the_other_writes_across_a_change(ending: &str) {
    let (server, _turn) = (kafka_url(), turn_to_register());
    with(&server, async |kafka| {
        let (topic, url) = (kafka.new_stream(1).await, registry_url());
        let peer = |version: u8, count: &str, orders: &[Value]| {
            let file = schema_path(&format!("order{version}.{ending}"));
            let mut peer =
                python("confluent_peer.py", &[&url, &kafka_brokers(), &topic, &file, count]);
            let printed = peer.args(orders.iter().map(Value::to_string)).output_for("").text();
            Vec::from_iter(printed.lines().map(|line| serde_json::from_str::<Order>(line).unwrap()))
        };
        peer(1, "0", &[json!({"id": BIG, "item": {"name": "thé"}})]);

        let registry = SchemaRegistry::connect(&url).await.unwrap();
        let (old, new) = (codec(&registry, 1, ending).await, codec(&registry, 2, ending).await);
        let (keys, stream) = (registry.codec().for_keys(), StreamName::from(&*topic));
        let record = encode(&new, &order(2, Some("ours")), &stream).await.unwrap();
        kafka.send(&topic, [encode_key(&keys, &2_i64, &stream, record).await.unwrap()]).await;
        let with_registry = |verb| {
            sea(&[verb, &format!("{server}/{topic}"), "--registry", &url, "--registry-keys"])
        };
        let mut produce = with_registry("produce");
        produce.args(["--key-field", "id", "--record", "shop.Till.Order"]);
        produce.output_for(json!(order(-BIG, Some("typed"))).to_string()).text();

        let expected = [
            order(BIG, None),
            order(2, Some("ours")),
            order(-BIG, Some("typed")),
            order(4, Some("theirs")),
        ];
        assert_eq!(peer(2, "3", &[json!(expected[3])]), expected[..3]);
        let ids = expected.each_ref().map(|it| it.id);
        assert_eq!(Vec::from_iter(peer(1, "4", &[]).iter().map(|it| it.id)), ids);

        let messages = kafka.read_to_end(&topic, ConsumerOptions::new()).await;
        assert_eq!(messages.len(), 4);
        for (message, order) in messages.iter().zip(&expected) {
            assert_eq!(decode(&new, message).await.unwrap().as_ref(), Some(order));
            assert_eq!(
                decode(&old, message).await.unwrap(),
                Some(OldOrder { id: order.id, item: order.item.clone() })
            );
            assert_eq!(decode_key(&keys, message).await.unwrap(), Some(order.id));
        }
        let printed =
            with_registry("consume").args(["-e", "--format", "json"]).output_for("").text();
        let lines = printed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let plain = lines.map(|line| {
            (
                line["key"].clone(),
                serde_json::from_str::<Order>(line["payload"].as_str().unwrap()).unwrap(),
            )
        });
        assert_eq!(Vec::from_iter(plain), expected.map(|it| (json!(it.id.to_string()), it)));
    });
}

#[test]
fn avro() {
    each_reads_what_the_other_writes_across_a_change("avsc");
}

#[test]
fn protobuf() {
    each_reads_what_the_other_writes_across_a_change("proto");
}

#[test]
fn json_schema() {
    each_reads_what_the_other_writes_across_a_change("json");
}

#[test]
fn a_topology_has_schemas_for_keys_and_values_on_another_backend() {
    let (server, _turn) = (redis_url(), turn_to_register());
    with(&server, async |redis| {
        let registry = SchemaRegistry::connect(&registry_url()).await.unwrap();
        let (orders, long) = (codec(&registry, 2, "avsc").await, Schema::avro(r#""long""#));
        let keys = registry.codec().schema(long).for_keys();
        let items = std::fs::read_to_string(schema_path("item.proto")).unwrap();
        let items = registry.codec().schema(Schema::protobuf(items)).prost();
        let (input, output) = (StreamName::from(redis.new_stream(2).await), unique_name("items"));
        let record = encode(&orders, &order(7, None), &input).await.unwrap();
        redis.send(&input, [encode_key(&keys, &7_i64, &input, record).await.unwrap()]).await;

        let topology = Topology::new();
        let source = Source::<Order>::new(format!("{server}/{input}?until=end"), orders);
        let sink =
            Sink::new(format!("{server}/{output}"), items.clone()).key_codec::<i64>(keys.clone());
        topology
            .stream(source.key_codec::<i64>(keys.clone()))
            .map(|order| order.item)
            .to_sink(sink);
        Application::new(&topology)
            .group(unique_name("app"))
            .shutdown_on(Default::default())
            .run()
            .await
            .unwrap();
        let [message] = &redis.read_to_end(&output, ConsumerOptions::new()).await[..] else {
            panic!()
        };
        assert_eq!(decode(&items, message).await.unwrap(), Some(order(7, None).item));
        assert_eq!(decode_key(&keys, message).await.unwrap(), Some(7_i64));
    });
}

#[test]
fn instances_that_register_at_one_moment_all_succeed() {
    let _turn = turn_to_register();
    with("memory://registry", async |_| {
        for _ in 0..5 {
            let name = unique_name("n").replace('-', "_");
            let schema =
                Schema::avro(json!({"type": "fixed", "name": name, "size": 1}).to_string());
            let instance = async |_| {
                SchemaRegistry::connect(&registry_url()).await?.register(&name, &schema).await
            };
            futures::future::try_join_all((0..4).map(instance)).await.unwrap();
        }
    });
}

fn named(error: Error) -> SchemaError {
    assert!(!error.is_retryable(), "{error:#}");
    *error.cause_as().unwrap_or_else(|| panic!("{error:#}"))
}

#[test]
fn subjects_follow_the_strategy_and_failures_have_names() {
    let _turn = turn_to_register();
    with("memory://registry", async |_| {
        let registry = SchemaRegistry::connect(&registry_url()).await.unwrap();
        let (stream, space) =
            (StreamName::from(unique_name("a/b c")), unique_name("n").replace('-', "_"));
        let with_field = |kind: &str| {
            let text = json!({"type": "record", "name": "Item", "namespace": space, "fields": [{"name": "name", "type": kind}]});
            registry.codec().schema(Schema::avro(text.to_string()))
        };
        let (codec, item) = (with_field("string"), order(1, None).item);
        for unwilling in [Writing::Registered, Writing::Latest] {
            let error =
                encode(&codec.clone().writing(unwilling), &item, &stream).await.unwrap_err();
            assert_eq!(named(error), SchemaError::UnknownSubject);
        }
        let mut payloads = Vec::new();
        for subjects in [Subjects::Topic, Subjects::Record, Subjects::TopicRecord] {
            payloads.push(encode(&codec.clone().subjects(subjects), &item, &stream).await.unwrap());
        }
        let all: Vec<String> = serde_json::from_str(&ask_registry("/subjects", "").1).unwrap();
        for subject in
            [format!("{stream}-value"), format!("{space}.Item"), format!("{stream}-{space}.Item")]
        {
            assert!(all.contains(&subject), "{subject} in {all:?}");
        }
        let latest = registry.codec().subjects(Subjects::Record).record(format!("{space}.Item"));
        assert_eq!(encode(&latest, &item, &stream).await.unwrap(), payloads[1]);

        let rule = registry_url() + &format!("/config/{space}.Item");
        let put = r#"import sys, urllib.request as r
r.urlopen(r.Request(sys.argv[1], b'{"compatibility":"BACKWARD"}', {"Content-Type": "application/json"}, method="PUT"))"#;
        std::process::Command::new("python3").args(["-c", put, &rule]).output_for("").text();
        let numbers = with_field("long").subjects(Subjects::Record);
        assert_eq!(
            named(
                encode(&numbers.clone().json_text(), r#"{"name":1}"#, &stream).await.unwrap_err()
            ),
            SchemaError::Incompatible
        );
        let broken = registry.codec().schema(Schema::protobuf("message {"));
        assert_eq!(
            named(encode(&broken, &item, &stream).await.unwrap_err()),
            SchemaError::InvalidSchema
        );

        for (payload, expected) in [
            (payloads[0].payload().unwrap(), SchemaError::Incompatible),
            (b"\0\x7f\0\0\0x", SchemaError::UnknownId),
            (b"\0\xff\0\0\0x", SchemaError::UnknownId),
            (b"\0\0\0\0\0x", SchemaError::UnknownId),
            (b"\x01 is no GUID that it has", SchemaError::UnknownId),
            (b"{}", SchemaError::NotFramed),
        ] {
            let message =
                Message::new(ShardId::new(&stream, 0), 0.into(), Timestamp::now(), payload.into());
            assert_eq!(
                named(decode::<Item>(&numbers, &message).await.unwrap_err()),
                expected,
                "{payload:?}"
            );
        }
    });
}

#[test]
fn the_command_registers_a_file_and_stops_at_what_does_not_fit() {
    let (url, registry) = (fresh_url(&sqlite_url()), registry_url());
    let (item, _turn) = (unique_name("item"), turn_to_register());
    let produce = |url: &str, file: &str| {
        sea(&["produce", url, "--registry", &registry, "--schema", &schema_path(file)])
    };
    produce(&format!("stdio:///{item}"), "item.avsc")
        .args(["--format", "csv"])
        .output_for("name\ntea\n")
        .bytes();
    let orders = format!("{{\"id\":{BIG},\"item\":{{\"name\":\"tea\"}},\"note\":\"hot\"}}\n");
    let mut with_reference = produce(&url, "order2.avsc");
    with_reference.args(["--reference", &format!("shop.Item={item}-value:1")]);
    with_reference
        .output_for(format!("{orders}\n{{\"id\":1,\"iten\":2}}\n{orders}"))
        .failed_with("input line 3");
    sea(&["produce", &url]).output_for("bare\n").text();

    let consume =
        || sea(&["consume", &url, "--registry", &registry, "-e", "--group", "g"]).output_for("");
    assert_eq!(consume().failed_with("not framed for a Schema Registry").stdout, orders.as_bytes());
    assert_eq!(consume().failed_with("message 1 of shard 0").stdout, b"");
}
