//! Outages, logins and IDs in headers, with a stand-in before the real registry.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use sea_streamer::{codec::*, schema_registry::*, topology::*, *};
use sea_streamer_testkit::{eventually, servers::Certificates};

use super::{ask_registry, registry_url};
use crate::support::*;

fn text_codec(registry: &SchemaRegistry) -> SchemaCodec {
    registry.codec().schema(Schema::avro(r#""string""#))
}

#[derive(Default)]
struct Gate {
    is_shut: AtomicBool,
    turned_away: AtomicUsize,
    passed: AtomicUsize,
}

/// Runs `program` on three messages while the registry fails in each way, and then works again.
fn through_an_outage(program: impl AsyncFnOnce(SchemaCodec, String, String)) {
    let (server, gate) = (sqlite_url(), Arc::new(Gate::default()));
    let keeper = gate.clone();
    let url = serve_web(None, move |request| {
        if !keeper.is_shut.load(SeqCst) {
            keeper.passed.fetch_add(1, SeqCst);
            return ask_registry(&request.path, &request.body);
        }
        let turn = keeper.turned_away.fetch_add(1, SeqCst);
        keeper.is_shut.store(turn < 4, SeqCst);
        // Longer than a handler's time limit.
        std::thread::sleep(Duration::from_millis(if turn < 1 { 600 } else { 0 }));
        ([503, 401, 404, 200, 400][turn.min(4)], r#"{"error_code":1}"#.into())
    });
    with(&server, async |fixture| {
        let direct = text_codec(&SchemaRegistry::connect(&registry_url()).await.unwrap());
        let [input, output] = [(); 2].map(|()| unique_name("stream"));
        let producer = fixture.writer(&input).await.typed(direct.clone());
        for word in ["a", "b", "c"] {
            producer.send_value(word).await.unwrap().await.unwrap();
        }
        let codec = text_codec(&SchemaRegistry::connect(&url).await.unwrap());
        gate.is_shut.store(true, SeqCst);
        soon(program(
            codec,
            format!("{server}/{input}?until=end&group=g"),
            format!("{server}/{output}"),
        ))
        .await;

        let mut results = Vec::<String>::new();
        for message in fixture.read_to_end(&output, ConsumerOptions::new()).await {
            results.extend(decode(&direct, &message).await.unwrap());
        }
        assert_eq!((results.concat(), gate.turned_away.load(SeqCst)), ("abc".into(), 5));
        // To connect, for the schema, and to look for it and register it under the output's subject.
        assert!(gate.passed.load(SeqCst) <= 4);
    });
}

#[test]
fn a_processor_waits_whatever_its_policy_and_time_limit() {
    for policy in [OnFailure::Stop, OnFailure::DeadLetter(fresh_url(&sqlite_url()))] {
        through_an_outage(async |codec, input, output| {
            let pause = Duration::from_millis(10);
            let processor = Processor::new()
                .input(input)
                .output(output)
                .on_failure(policy)
                .shutdown_on(Default::default());
            let processor =
                processor.retries(0).backoff(pause, pause).timeout(Duration::from_millis(300));
            let copy = async |word: Option<String>, _: &Message, out: &mut Emitter| {
                Ok(out.send_value(&codec, &word.unwrap()).await?)
            };
            assert_eq!(processor.run_typed(codec.clone(), copy).await.unwrap().dead_lettered, 0);
        });
    }
}

#[test]
fn a_topology_waits_in_place_to_read_and_to_write() {
    let run = async |topology: Topology| {
        let application =
            Application::new(&topology).on_failure(OnFailure::Skip).shutdown_on(Default::default());
        assert_eq!(application.run().await.unwrap().skipped, 0);
    };
    // Without a group, nothing could be done again.
    through_an_outage(async |codec, input, output| {
        let topology = Topology::new();
        topology
            .stream(Source::<String>::new(input.replace("&group=g", ""), codec.clone()))
            .to(output, codec);
        run(topology).await;
    });
    through_an_outage(async |codec, input, output| {
        let (topology, direct) =
            (Topology::new(), SchemaRegistry::connect(&registry_url()).await.unwrap());
        topology.stream(Source::<String>::new(input, direct.codec())).to(output, codec);
        run(topology).await;
    });
}

#[test]
fn a_typed_consumer_waits() {
    through_an_outage(async |codec, input, output| {
        let mut words = consumer(&input).await.unwrap().typed::<String, _>(codec.clone());
        let copies = producer(&output).await.unwrap().typed(codec);
        while let Some(word) = words.next().await.unwrap() {
            copies.send_value(word.value().unwrap().unwrap()).await.unwrap().await.unwrap();
            words.ack(&word);
        }
    });
}

#[test]
fn a_topology_that_waits_says_so_and_can_be_stopped() {
    let url = serve_web(None, |request| {
        if request.path == "/schemas/types" { (200, "[]".into()) } else { (503, String::new()) }
    });
    let server = sqlite_url();
    with(&server, async |fixture| {
        let (input, topology) = (fixture.new_stream(1).await, Topology::new());
        fixture.send(&input, [b"\0\0\0\0\x01x"]).await;
        let codec = SchemaRegistry::connect(&url).await.unwrap().codec();
        topology
            .stream(Source::<String>::new(format!("{server}/{input}?group=g"), codec))
            .to(fresh_url(&server), Text);
        let (stop, health) = (CancellationToken::new(), Health::new());
        let running = tokio::spawn(
            Application::new(&topology).health(&health).shutdown_on(stop.clone()).run(),
        );
        eventually(async || matches!(health.status(), Status::Degraded(_))).await;
        stop.cancel();
        _ = soon(running).await.unwrap();
        assert_eq!(
            fixture.describe_group("g").await.map_or(1, |group| group.positions[0].lag.unwrap()),
            1
        );
    });
}

#[test]
fn each_way_to_log_in_admits_the_right_and_shows_no_secret() {
    let _turn = super::turn_to_register();
    let (ours, theirs) = (Certificates::generate(), Certificates::generate());
    let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("app:{PASSWORD}")));
    let guarded = serve_web(Some((&ours, false)), move |request| {
        match request.authorization == basic
            || request.authorization == format!("Bearer {PASSWORD}")
        {
            true => ask_registry(&request.path, &request.body),
            false => {
                (401, format!(r#"{{"error_code":401,"message":"no {}"}}"#, request.authorization))
            }
        }
    });
    let mutual =
        serve_web(Some((&ours, true)), |request| ask_registry(&request.path, &request.body));
    let (token, settings) = (
        secret_file(PASSWORD),
        secret_file(&format!("acks=1\r\nbasic.auth.user.info=app:{PASSWORD}")),
    );
    let (ca, as_app) = (format!("tls_ca={}", ours.path("ca.crt")), |password| {
        guarded.replace("//", &format!("//app{password}@"))
    });
    for (url, refusal) in [
        (format!("{}?{ca}", as_app(format!(":{PASSWORD}"))), None),
        (format!("{}?{ca}&password_env=RIGHT", as_app(String::new())), None),
        (format!("{guarded}?{ca}&token_file={}", token.path().display()), None),
        (format!("{guarded}?{ca}&config={}", settings.path().display()), None),
        (format!("{mutual}?{ca}&tls_cert={}", ours.path("client.pem")), None),
        (format!("{}?{ca}", as_app(format!(":{WRONG_PASSWORD}"))), Some("refused the credentials")),
        (format!("{guarded}?{ca}&token={WRONG_PASSWORD}"), Some("refused the credentials")),
        (format!("{guarded}?{ca}&tokn={WRONG_PASSWORD}"), Some("did you mean")),
        (as_app(format!(":{PASSWORD}")), Some("is not trusted")),
        (as_app(format!(":1/{PASSWORD}")), Some("%2F")),
        (
            format!("{mutual}?{ca}&tls_cert={}", theirs.path("client.pem")),
            Some("cannot ask the Schema Registry"),
        ),
        (registry_url().replace("v6", "v0"), Some("no Schema Registry here")),
    ] {
        let mut produce = sea(&["-v", "produce", "memory://x/logins", "--registry", &url]);
        produce.args(["--schema", &super::schema_path("item.avsc")]).env("RIGHT", PASSWORD);
        let finished = produce.output_for(r#"{"name":"tea"}"#);
        assert!(
            !["s3cret", "Basic ", "PRIVATE"].iter().any(|sign| finished.stderr.contains(sign)),
            "{}",
            finished.stderr
        );
        match refusal {
            Some(words) => _ = finished.failed_with(words),
            None => _ = finished.text(),
        }
    }
}

#[test]
fn a_lost_race_to_register_is_tried_again_and_never_blamed_on_the_schema() {
    // What Apicurio answers while another client's registration is under way.
    const LOST: [(u16, &str); 2] = [
        (500, r#"{"message":"Timeout trying to lock table","error_code":500}"#),
        (409, r#"{"message":"An artifact with ID 's' already exists.","error_code":409}"#),
    ];
    let register = async |losses: usize| {
        let tries = AtomicUsize::new(0);
        let url = serve_web(None, move |request| {
            let turn = request.path.ends_with("/versions").then(|| tries.fetch_add(1, SeqCst));
            match turn.filter(|&turn| turn < losses) {
                Some(turn) => (LOST[turn % 2].0, LOST[turn % 2].1.into()),
                None => ask_registry(&request.path, &request.body),
            }
        });
        let registry = SchemaRegistry::connect(&url).await.unwrap();
        registry.register(&unique_name("s"), &Schema::avro(r#""string""#)).await
    };
    with("memory://registry", async |_| {
        let (late, never) = tokio::join!(register(6), register(usize::MAX));
        assert_eq!(late.unwrap(), 1);
        let error = never.unwrap_err();
        assert!(format!("{error:#}").contains("already exists"), "{error:#}");
        assert!(error.is_retryable() && error.cause_as::<SchemaError>().is_none(), "{error:#}");
    });
}

#[test]
fn an_id_in_a_header_is_written_and_read_and_not_passed_on() {
    const GUID: &str = "00010203-0405-0607-0809-0a0b0c0d0e0f";
    let url = serve_web(None, |request| match &*request.path {
        "/schemas/types" => (200, "[]".into()),
        path if path.starts_with("/schemas") && !path.ends_with(GUID) => {
            (404, r#"{"error_code":40403}"#.into())
        }
        _ => {
            let schema = "syntax = 'proto3'; message A {} message B { string name = 1; }";
            (200, serde_json::json!({"id": 1, "guid": GUID, "schemaType": "PROTOBUF", "schema": schema}).to_string())
        }
    });
    with("memory://registry", async |_| {
        let registry = SchemaRegistry::connect(&format!("{url}?id_in_header=true")).await.unwrap();
        let (codec, stream) = (registry.codec().record("B").json_text(), StreamName::from("in"));
        let record = encode(&codec, r#"{"name":"x"}"#, &stream).await.unwrap();
        let header = Vec::from_iter([1].into_iter().chain(0..16).chain([2, 2]));
        assert_eq!(record, Record::new(b"\x0a\x01x").with_header("__value_schema_id", header));

        let topology = Topology::new();
        topology.stream(Source::<String>::new("stdio:///in", codec)).to("stdio:///out", Text);
        let mut driver = TestDriver::new(&topology).unwrap();
        driver.send("in", record).unwrap();
        let [result] = &driver.receive("out").unwrap()[..] else { panic!() };
        assert_eq!((result.text().unwrap(), result.headers()), (r#"{"name":"x"}"#, &[][..]));

        let real =
            text_codec(&SchemaRegistry::connect(&registry_url()).await.unwrap()).id_in_header(true);
        assert!(
            format!("{:#}", encode(&real, "x", &stream).await.unwrap_err()).contains("has GUIDs")
        );
    });
}
