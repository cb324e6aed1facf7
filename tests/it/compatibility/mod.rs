//! Data that earlier releases stored must open whole. See `tests/fixtures`.

mod scene;
mod tables;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use sea_streamer::{
    ConsumerOptions, Message, ProducerOptions, Record, ShardId, StreamOptions, Timestamp,
    backend::Cursor, stdio::Format,
};
use sea_streamer_testkit::servers::{KafkaCluster, RedisServer};

use crate::support::*;

const FORMATS: [(Format, &str); 2] = [(Format::Log, "log"), (Format::Json, "json")];

fn releases() -> Vec<PathBuf> {
    let entries = fs::read_dir(repository().join("tests/fixtures")).unwrap();
    let folders: Vec<_> =
        entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect();
    assert!(!folders.is_empty());
    folders
}

async fn lines_of(file: &Path, format: &str) -> Vec<Message> {
    let url = format!("stdio:///any?any_stream=true&format={format}&file={}", file.display());
    let (mut consumer, mut messages) = (sea_streamer::consumer(&url).await.unwrap(), Vec::new());
    while let Some(message) = consumer.next().await.unwrap() {
        messages.push(message);
    }
    messages
}

#[tokio::test]
async fn stdio_lines() {
    for release in releases() {
        for (_, format) in FORMATS {
            let messages = lines_of(&release.join(format!("lines.{format}")), format).await;
            scene::assert_awkward(&messages);
            assert_eq!(
                (messages[3].shard_id(), messages[3].sequence()),
                (&ShardId::new("a b", 2), 3.into())
            );
        }
    }
}

#[test]
fn an_sqlite_file() {
    for release in releases() {
        let copy = sqlite_path();
        fs::write(&copy, fs::read(release.join("shop.db")).unwrap()).unwrap();
        go_on(&format!("sqlite://{copy}"), &release);
    }
}

#[test]
fn an_export() {
    // Release 0.9 had no exports.
    for release in releases().into_iter().filter(|release| !release.ends_with("0.9")) {
        let copy = sqlite_path();
        fs::write(&copy, fs::read(release.join("shop.db")).unwrap()).unwrap();
        let [server, from, to] =
            ["", "/clicks", "/results"].map(|stream| format!("sqlite://{copy}{stream}"));
        sea(&["reset", &from, &to, "--group", "app", "--yes"]).output_for("").text();
        let export = fs::read(release.join("app.state")).unwrap();
        sea(&["state", "import", &server, "--group", "app"]).output_for(export).text();
        go_on(&server, &release);
    }
}

#[test]
fn redis_keys() {
    for release in releases() {
        let directory = tempfile::tempdir().unwrap();
        fs::copy(release.join("redis.rdb"), directory.path().join("dump.rdb")).unwrap();
        let server = RedisServer::start(&["--dir", directory.path().to_str().unwrap()]);
        server.await_health();
        go_on(&server.url(), &release);
    }
}

#[test]
fn a_postgres_schema() {
    // Release 0.9 had no such backend.
    for release in releases().into_iter().filter(|release| !release.ends_with("0.9")) {
        let (url, dump) = (postgres_url(), fs::read(release.join("postgres.sql")).unwrap());
        postgres_program("psql", &url)
            .args(["-Xq", "-v", "ON_ERROR_STOP=1"])
            .output_for(dump)
            .text();
        go_on(&url, &release);
    }
}

fn postgres_program(name: &str, url: &str) -> Command {
    let mut command =
        Command::new(Path::new(&std::env::var("POSTGRES_PROGRAMS").unwrap()).join(name));
    command.args(["-d", url]);
    command
}

fn go_on(server: &str, release: &Path) {
    with(server, async |fixture| {
        scene::check_options_and_groups(fixture).await;
        scene::finish(fixture, server).await;
        if !release.ends_with("0.9") {
            assert!(!fixture.read_to_end("rows", ConsumerOptions::new()).await.is_empty());
            tables::finish(fixture, server).await;
        }
    });
}

#[test]
fn kafka_topics() {
    for release in releases() {
        let cluster = KafkaCluster::start(1);
        with(&cluster.url(), async |fixture| {
            load_topics(fixture, &release).await;
            scene::finish(fixture, &cluster.url()).await;
        });
    }
}

/// A broker gives each topic a new ID, so the checkpoints are made to name those.
async fn load_topics(fixture: &Fixture, release: &Path) {
    let ids: BTreeMap<String, String> =
        serde_json::from_slice(&fs::read(release.join("kafka-ids.json")).unwrap()).unwrap();
    let mut renamed = Vec::new();
    for (topic, old) in ids {
        let options = if topic.starts_with("__") {
            StreamOptions::new()
                .shards(if topic.ends_with(".claims") { 1 } else { 8 })
                .compact(true)
        } else {
            StreamOptions::new()
        };
        fixture.create_stream(&topic, options).await.unwrap();
        let new = fixture.backend().stream_identity(&topic.into()).await.unwrap();
        let hashed =
            |id: &str| Cursor::new(0.into(), None).in_stream(id).to_string()[1..].to_owned();
        renamed.extend([(hashed(&old), hashed(&new)), (old, new)]);
    }
    let producer = fixture.unanchored_producer(ProducerOptions::new()).await.unwrap();
    for message in lines_of(&release.join("kafka.json"), "json").await {
        let mut record =
            Record::from(&message).with_stream(message.stream()).with_shard(message.shard());
        if let Some(Ok(text)) = message.payload().map(str::from_utf8) {
            record = record.with_payload(
                renamed.iter().fold(text.to_owned(), |text, (old, new)| text.replace(old, new)),
            );
        }
        producer.send(record).await.unwrap();
    }
    producer.close().await.unwrap();
}

#[test]
#[ignore = "writes new fixtures into the folder that FIXTURES names"]
fn write() {
    let folder = PathBuf::from(std::env::var("FIXTURES").unwrap());
    fs::create_dir(&folder).unwrap();
    let save = |name: &str, format: Format, messages: &[Message]| {
        let mut lines = Vec::new();
        format.write_lines(messages, &mut lines);
        fs::write(folder.join(name), lines).unwrap();
    };
    let stored = |(record, number): (Record, u64)| {
        Message::new(ShardId::new("a b", 2), number.into(), Timestamp::now(), record)
    };
    let messages: Vec<_> = scene::awkward_records().into_iter().zip(0..).map(stored).collect();
    FORMATS
        .into_iter()
        .for_each(|(format, name)| save(&format!("lines.{name}"), format, &messages));

    let (file, redis, postgres) = (sqlite_path(), RedisServer::start(&[]), postgres_url());
    for server in [format!("sqlite://{file}"), redis.url(), postgres.clone()] {
        with(&server, async |fixture| {
            scene::begin(fixture, &server, 2).await;
            tables::work(&server, false).await;
        });
    }
    let export =
        sea(&["state", "export", &format!("sqlite://{file}"), "--group", "app"]).output_for("");
    fs::write(folder.join("app.state"), export.bytes()).unwrap();
    let database = rusqlite::Connection::open(&file).unwrap();
    assert_eq!(database.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0)), Ok(0));
    fs::copy(file, folder.join("shop.db")).unwrap();
    assert_eq!(redis.ask("SAVE"), "OK");
    fs::copy(redis.directory().join("dump.rdb"), folder.join("redis.rdb")).unwrap();

    let dump = postgres_program("pg_dump", &postgres)
        .args(["--no-owner", "--inserts"])
        .output_for("")
        .text();
    // Not every version of psql knows the commands that pg_dump adds for it.
    let statements = dump.split_inclusive('\n').filter(|line| !line.starts_with('\\'));
    fs::write(folder.join("postgres.sql"), String::from_iter(statements)).unwrap();

    // With one shard there is no repartitioning, whose offsets a copy could not keep.
    let cluster = KafkaCluster::start(1);
    with(&cluster.url(), async |fixture| {
        scene::begin(fixture, &cluster.url(), 1).await;
        let listing = Command::new("kcat")
            .args(["-LJ", "-b", &cluster.url().replace("kafka://", "")])
            .output_for("")
            .json();
        let topics = listing["topics"]
            .as_array()
            .unwrap()
            .iter()
            .map(|topic| topic["topic"].as_str().unwrap());
        let (mut ids, mut messages) = (BTreeMap::new(), Vec::new());
        for topic in
            topics.filter(|topic| !["__consumer_offsets", "__transaction_state"].contains(topic))
        {
            ids.insert(topic, fixture.backend().stream_identity(&topic.into()).await.unwrap());
            messages.extend(fixture.read_to_end(topic, ConsumerOptions::new()).await);
        }
        save("kafka.json", Format::Json, &messages);
        fs::write(
            folder.join("kafka-ids.json"),
            serde_json::to_string_pretty(&ids).unwrap() + "\n",
        )
        .unwrap();
    });
}
