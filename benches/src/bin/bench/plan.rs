//! What is run beside what, and the ratio that we aim for.

use sea_streamer_benches::nexmark;

use crate::{
    job::Program, kafka, mqtt, operators, ours::Program::*, postgres, redis, sqlite, stateful,
    tools::Tool,
};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Work {
    Produce,
    Consume,
    Relay,
    /// Three processes in a row.
    Pipe,
    /// Into or out of a user's table.
    Table,
    Stateful(stateful::Task),
    Nexmark(u8),
    /// The program prints a figure in each of these units, and lower is better.
    Figure(&'static [&'static str]),
}

/// Programs that take turns at the same work.
pub(crate) struct Suite {
    pub(crate) name: String,
    pub(crate) backend: &'static str,
    pub(crate) work: Work,
    pub(crate) programs: Vec<(&'static str, Program)>,
    /// The places of one program and its baseline, and the target.
    pub(crate) ratios: Vec<(usize, usize, f64)>,
}

pub(crate) fn suites() -> Vec<Suite> {
    let suite = |backend, task: &str, work, programs: &[_], ratios: &[_]| Suite {
        name: format!("{backend}-{task}"),
        backend,
        work,
        programs: programs.to_vec(),
        ratios: ratios.to_vec(),
    };
    let us = |program| ("sea-streamer", Program::Ours(program));
    let redis_rs = |program| ("redis-rs", Program::Redis(program));
    let rusqlite = |program| ("rusqlite", Program::Sqlite(program));
    let tool = |name, tool| (name, Program::Tool(tool));
    let relays = [("loop", Loop), ("Processor", Processor), ("exactly-once", ExactlyOnce)];
    let (relays, relay_ratios) =
        (relays.map(|(name, ours)| (name, Program::Ours(ours))), [(1, 0, 0.95), (2, 1, 0.85)]);

    let redis_writers = [
        us(Produce),
        tool("the produce command", Tool::ProduceCommand),
        redis_rs(redis::Program::Produce),
        tool("redis-benchmark", Tool::RedisBenchmark),
    ];
    let redis_members = [us(ConsumeInGroup), redis_rs(redis::Program::ConsumeInGroup)];
    let redis_relays = [&relays[..], &[redis_rs(redis::Program::Relay)]].concat();
    let redis_latency = [
        us(Latency),
        redis_rs(redis::Program::Latency),
        ("sea-streamer, one thread", Program::Ours(SingleThreadLatency)),
        ("redis-rs, two threads", Program::Redis(redis::Program::ThreadedLatency)),
    ];
    let kafka_writers = [
        us(Produce),
        ("ThreadedProducer", Program::Kafka(kafka::Program::ThreadedProducer)),
        tool("kcat", Tool::KcatProduce),
        tool("Java perf tool", Tool::JavaProduce),
    ];
    let kafka_readers = [
        us(Consume),
        ("BaseConsumer", Program::Kafka(kafka::Program::BaseConsumer)),
        tool("kcat", Tool::KcatConsume),
        tool("Java perf tool", Tool::JavaConsume),
    ];
    let mut suites = vec![
        suite("redis", "produce", Work::Produce, &redis_writers, &[(0, 2, 0.95), (1, 2, 0.95)]),
        suite(
            "redis",
            "consume",
            Work::Consume,
            &[us(Consume), redis_rs(redis::Program::Consume)],
            &[(0, 1, 1.0)],
        ),
        suite("redis", "group", Work::Consume, &redis_members, &[(0, 1, 1.3)]),
        suite(
            "redis",
            "relay",
            Work::Relay,
            &redis_relays,
            &[&[(0, 3, 0.75)], &relay_ratios[..]].concat(),
        ),
        suite(
            "redis",
            "latency",
            Work::Figure(&["µs at the median", "µs at p99"]),
            &redis_latency,
            &[(0, 1, 1.2), (2, 1, 1.2), (0, 3, 1.2)],
        ),
        suite("kafka", "produce", Work::Produce, &kafka_writers, &[(0, 1, 1.0)]),
        suite("kafka", "consume", Work::Consume, &kafka_readers, &[(0, 1, 1.2), (0, 2, 0.9)]),
        suite("kafka", "relay", Work::Relay, &relays, &relay_ratios),
        suite(
            "sqlite",
            "produce",
            Work::Produce,
            &[us(Produce), rusqlite(sqlite::Program::Produce)],
            &[(0, 1, 0.8)],
        ),
        suite(
            "sqlite",
            "consume",
            Work::Consume,
            &[us(Consume), rusqlite(sqlite::Program::Consume)],
            &[(0, 1, 0.9)],
        ),
        suite("sqlite", "relay", Work::Relay, &relays, &relay_ratios),
        suite(
            "stdio",
            "pipe",
            Work::Pipe,
            &[tool("the relay command", Tool::RelayCommand), relays[0], tool("cat", Tool::Cat)],
            &[(0, 2, 0.3), (1, 2, 0.3)],
        ),
    ];
    for (task, work, ours, by_hand) in [
        ("produce", Work::Produce, mqtt::Program::OursProduce, mqtt::Program::Produce),
        ("consume", Work::Consume, mqtt::Program::OursConsume, mqtt::Program::Consume),
    ] {
        let programs = [("sea-streamer", Program::Mqtt(ours)), ("rumqttc", Program::Mqtt(by_hand))];
        suites.push(suite("mqtt", task, work, &programs, &[(0, 1, 0.9)]));
    }
    let sql = Program::Postgres;
    for (task, work, ours, baseline, target) in [
        ("produce", Work::Produce, Program::Ours(Produce), postgres::Program::Produce, 0.8),
        ("consume", Work::Consume, Program::Ours(Consume), postgres::Program::Consume, 0.8),
        ("upsert", Work::Table, sql(postgres::Program::OursUpsert), postgres::Program::Upsert, 0.8),
        (
            "capture",
            Work::Table,
            sql(postgres::Program::OursCapture),
            postgres::Program::Recvlogical,
            0.7,
        ),
    ] {
        let name = if task == "capture" { "pg_recvlogical" } else { "tokio-postgres" };
        let programs = [("sea-streamer", ours), (name, sql(baseline))];
        suites.push(suite("postgres", task, work, &programs, &[(0, 1, target)]));
    }
    suites.extend([stateful::Task::Count, stateful::Task::Window, stateful::Task::Join].map(
        |task| {
            let programs = [
                ("sea-streamer", Program::Topology(task)),
                ("Kafka Streams", Program::KafkaStreams(task)),
            ];
            suite(
                "kafka",
                &format!("state-{task:?}").to_lowercase(),
                Work::Stateful(task),
                &programs,
                &[(0, 1, 4.0)],
            )
        },
    ));
    suites.extend(nexmark::QUERIES.map(|query| {
        let programs = [("sea-streamer", Program::Query(query)), ("Flink", Program::Flink(query))];
        let (name, has_peer) = (format!("nexmark-q{query:02}"), usize::from(query != 6));
        suite(
            "kafka",
            &name,
            Work::Nexmark(query),
            &programs[..=has_peer],
            &[(0, 1, 1.0)][..has_peer],
        )
    }));
    let alone = |program| [("sea-streamer", Program::Operator(program))];
    let foreign_keys = [
        ("one key", operators::Program::OneForeignKey),
        ("spread", operators::Program::SpreadForeignKeys),
    ];
    let foreign_keys = foreign_keys.map(|(name, program)| (name, Program::Operator(program)));
    suites.extend([
        suite(
            "redis",
            "lookup",
            Work::Figure(&["µs a record"]),
            &alone(operators::Program::Lookup),
            &[],
        ),
        suite("redis", "foreign-key", Work::Figure(&["ms"]), &foreign_keys, &[(0, 1, 2.0)]),
        suite(
            "redis",
            "restore",
            Work::Figure(&["s of CPU"]),
            &alone(operators::Program::Restore),
            &[],
        ),
    ]);
    let decoders = [
        ("registry", crate::schemas::Program::Registry),
        ("registry, resolving", crate::schemas::Program::Resolving),
        ("plain codec", crate::schemas::Program::Plain),
    ];
    let decoders = decoders.map(|(name, program)| (name, Program::Schemas(program)));
    suites.push(suite("sqlite", "avro", Work::Figure(&["ns"]), &decoders, &[(0, 2, 1.11)]));
    let idle = |backend| suite(backend, "idle", Work::Figure(&["% of a core"]), &[us(Idle)], &[]);
    suites.extend(["redis", "kafka", "sqlite"].map(idle));
    suites
}
