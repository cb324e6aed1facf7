//! One application, in two processes and with input flowing, through all that the years bring.

use rustix::process::Signal;
use sea_streamer_tests::{
    history::Id,
    ledger::{Books, OUTPUTS},
};

use super::*;

#[test]
fn from_sqlite_to_kafka() {
    live(&sqlite_url(), &kafka_url());
}

#[test]
fn from_kafka_to_redis() {
    live(&kafka_url(), &redis_url());
}

#[test]
fn from_redis_to_sqlite() {
    live(&redis_url(), &sqlite_url());
}

struct Deployment<'a> {
    site: &'a Site<'a>,
    /// The server with the outputs and the state.
    home: &'a str,
    instances: Vec<Process>,
}

impl Deployment<'_> {
    fn instance(&self, version: u8, options: &str) -> Process {
        let (Site { group, disk, .. }, prefix) =
            (self.site, format!("{}/{}", self.home, self.site.name("")));
        let input = self.site.url(&format!(
            "in?group={group}&guarantee=exactly-once&lease=6s&settle=7s&state_dir={}&dead_letter={prefix}rejected{options}",
            disk.path().display()
        ));
        worker(&["ledger", &version.to_string(), &input, &prefix]).start()
    }

    /// Starts a new instance before it stops each old one.
    async fn roll_out(&mut self, version: u8) {
        for old in std::mem::take(&mut self.instances) {
            self.instances.push(self.instance(version, ""));
            let new = self.instances.last().unwrap();
            eventually(async || new.stderr().contains("it is ready")).await;
            stop(old).await;
        }
        self.await_progress().await;
    }

    async fn read(&self, server: &str, output: &str) -> Vec<Message> {
        let streamer = SeaStreamer::connect(server).await.unwrap();
        if streamer.describe_stream(&self.site.name(output)).await.is_err() {
            return Vec::new();
        }
        let options = ConsumerOptions::new().until(Until::End);
        let mut consumer = streamer.consumer(&[&self.site.name(output)], options).await.unwrap();
        let mut messages = Vec::new();
        while let Some(message) = consumer.next().await.unwrap() {
            messages.push(message);
        }
        messages
    }

    /// Waits until every account has had an entry that is sent from now on.
    async fn await_progress(&self) {
        let sent = self.site.read("in").await.len() as u32;
        let is_new = |it: &&Message| {
            it.text().unwrap().split(' ').nth(2).unwrap().parse::<u32>().unwrap() >= sent / SENDERS
        };
        eventually(async || {
            let statements = self.read(self.home, "accounts").await;
            let accounts: std::collections::BTreeSet<_> =
                statements.iter().filter(is_new).map(key_of).collect();
            accounts.len() == 16 * SENDERS as usize
        })
        .await;
    }
}

const SENDERS: u32 = 3;

async fn stop(mut instance: Process) {
    if !instance.has_ended() {
        instance.signal(Signal::TERM);
    }
    eventually(async || instance.has_ended()).await;
    let ended = instance.finish();
    // An instance that is given a task which a later version has migrated has to end.
    assert!(ended.code == Some(0) || ended.stderr.contains("later deployment"), "{}", ended.stderr);
}

fn live(first: &str, second: &str) {
    on_site(first, 2, async |site| {
        let (producer, silence) =
            (site.fixture.writer(&site.name("in")).await, CancellationToken::new());
        let is_silent = silence.clone();
        let producing = tokio::spawn(async move {
            for number in (0..).take_while(|_| !is_silent.is_cancelled()) {
                for sender in 0..SENDERS {
                    producer.send(Id { sender, number }.record()).await.unwrap();
                }
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            producer.close().await.unwrap();
        });

        let mut app = Deployment { site, home: first, instances: Vec::new() };
        app.instances = vec![app.instance(1, ""), app.instance(1, "")];
        app.await_progress().await;
        for version in [2, 3, 2] {
            app.roll_out(version).await;
        }

        sea(&["stream", "alter", &site.url("in"), "--shards", "8", "--yes"]).output_for("").text();
        let leader = || app.instances.iter().position(|it| it.stderr().contains("pauses to split"));
        eventually(async || leader().is_some()).await;
        // The stores are listed until the old tasks are frozen, and then not until all rows have moved.
        let (leader, state) = (
            leader().unwrap(),
            StoredState::new(&SeaStreamer::connect(first).await.unwrap(), &site.group),
        );
        soon(async {
            let is_undivided =
                async || state.get("none", b"").await.unwrap_err().kind() == ErrorKind::NotFound;
            while is_undivided().await
                && !app.instances[leader].stderr().contains("have been split")
            {}
        })
        .await;
        app.instances[leader].signal(Signal::KILL);
        app.instances[leader] = app.instance(2, "");
        app.await_progress().await;

        for instance in std::mem::take(&mut app.instances) {
            stop(instance).await;
        }
        let saved = site.state(&["export"]).output_for("").text();
        sea(&["state", "import", second, "--group", &site.group]).output_for(saved).text();
        app.home = second;
        app.instances = vec![app.instance(2, ""), app.instance(2, "")];
        app.await_progress().await;

        silence.cancel();
        producing.await.unwrap();
        for instance in std::mem::take(&mut app.instances) {
            stop(instance).await;
        }
        app.instance(2, "&until=end&finish=true").finish().text();

        let (input, mut outputs) = (site.read("in").await, BTreeMap::new());
        for output in OUTPUTS {
            outputs.insert(
                output,
                [app.read(first, output).await, app.read(second, output).await].concat(),
            );
        }
        assert!(input.iter().any(|message| message.shard() == 7) && !outputs["digits"].is_empty());
        let books = Books { input: &input, outputs, version: 2, refuses_long_results: false };
        assert_eq!((books.differences(), books.strays().len()), (Vec::new(), 0));
    });
}
