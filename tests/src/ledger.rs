//! An application in three versions, and what a batch computation gives for its input.
//!
//! Version 2 migrates a store, and derives a new one from it. Version 3 only derives another.

use std::{collections::BTreeMap, fmt::Debug, panic::resume_unwind, time::Duration};

use sea_streamer::{
    Message, Timestamp,
    codec::{Json, Text},
    topology::{Source, Topology, Windows},
};
use serde::{Deserialize, Serialize};

use crate::history::Id;

pub const OUTPUTS: [&str; 6] = ["accounts", "words", "spans", "sizes", "digits", "rejected"];
/// A server that takes no payload of this size refuses some results.
pub const LONG_RESULT: usize = 2000;

/// Event time begins here, because Kafka takes no result that is dated 0.
const EPOCH: i64 = 1_000_000_000_000;

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    /// It panics when its account has been written.
    Poison,
    /// It panics behind the repartitioning, and goes nowhere else.
    LatePoison,
    LongResult,
}

fn flaw(number: u32) -> Option<Flaw> {
    match number % 29 {
        3 => Some(Flaw::Poison),
        7 => Some(Flaw::LatePoison),
        12 => Some(Flaw::LongResult),
        _ => None,
    }
}

/// Panics for that flaw, without the noise of the panic hook.
fn choke_on(unwanted: Flaw, number: u32) -> u32 {
    if flaw(number) == Some(unwanted) { resume_unwind(Box::new("poison")) } else { number }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Account {
    count: u64,
    /// Tells the order of its entries.
    digest: u32,
    last: u32,
}

/// The account of version 1.
type Triple = (u32, u32, u64);

impl Account {
    fn with(self, number: u32) -> Self {
        let digest = self.digest.wrapping_mul(31).wrapping_add(number);
        Self { count: self.count + 1, digest, last: number }
    }

    fn from_triple((last, digest, count): Triple) -> Self {
        Self { count, digest, last }
    }

    fn statement(self) -> String {
        let width = if flaw(self.last) == Some(Flaw::LongResult) { LONG_RESULT } else { 0 };
        format!("{:width$}", format!("{} {} {}", self.count, self.digest, self.last))
    }
}

fn word(number: u32) -> String {
    format!("word{}", number % 11)
}

/// Each output's URL is `prefix` and its name.
pub fn topology(version: u8, input: &str, prefix: &str) -> Topology {
    let (topology, output) = (Topology::new(), |name| format!("{prefix}{name}"));
    let number = |text: &String| text.parse::<Id>().expect("an ID").number;
    let source = Source::new(input, Text)
        .timestamp(move |text| Timestamp::from_millis(EPOCH + i64::from(number(text))));
    let numbers = topology.stream(source).map(move |text| number(&text));
    let entries = numbers.filter(|number| flaw(*number) != Some(Flaw::LatePoison));

    numbers
        .key_by(|number| word(*number))
        .aggregate("words", 0, |sum, number| sum + u64::from(choke_on(Flaw::LatePoison, number)))
        .latest_to(output("words"), Json);
    // Its grace keeps every window open, and so every timer stored, until the finish.
    let spans = Windows::tumbling(Duration::from_millis(100)).grace(Duration::from_secs(3600));
    entries.windowed(spans.emit_on_close()).count("spans").to(output("spans"), Json);

    let accounts = if version == 1 {
        let add = |triple, number| {
            let Account { count, digest, last } = Account::from_triple(triple).with(number);
            (last, digest, count)
        };
        entries.aggregate("accounts", Triple::default(), add).map(Account::from_triple)
    } else {
        topology.migrate("accounts", 2, Account::from_triple);
        entries.aggregate("accounts", Account::default(), Account::with)
    };
    let statement =
        |it: Account| Account { last: choke_on(Flaw::Poison, it.last), ..it }.statement();
    accounts.to_stream().map(statement).to(output("accounts"), Text);
    if version >= 2 {
        accounts
            .group_by(|it| (it.count % 5).to_string())
            .aggregate("sizes", 0, |sum, it| sum + it.count, |sum, it| sum - it.count)
            .latest_to(output("sizes"), Json);
    }
    if version >= 3 {
        let digits = accounts.group_by(|it| (it.last % 10).to_string()).count("digits");
        digits.latest_to(output("digits"), Json);
    }
    topology
}

/// What an application has read and written.
pub struct Books<'a> {
    pub input: &'a [Message],
    /// By the names in [`OUTPUTS`]. Each key's messages are in order.
    pub outputs: BTreeMap<&'a str, Vec<Message>>,
    /// The one that has run last.
    pub version: u8,
    pub refuses_long_results: bool,
}

fn key_of(message: &Message) -> String {
    String::from_utf8_lossy(message.key().unwrap_or_default()).into_owned()
}

fn header(message: &Message, name: &str) -> String {
    String::from_utf8_lossy(message.header(&format!("sea-streamer.{name}")).unwrap_or_default())
        .into()
}

fn difference<T: Debug + PartialEq>(
    what: &str,
    expected: &BTreeMap<String, T>,
    found: &BTreeMap<String, T>,
) -> Option<String> {
    let key =
        expected.keys().chain(found.keys()).find(|&key| expected.get(key) != found.get(key))?;
    Some(format!(
        "{what} has {:?} for {key:?}, in place of {:?}",
        found.get(key),
        expected.get(key)
    ))
}

impl Books<'_> {
    /// The dead letters of messages that were placed among the old shards after the split.
    pub fn strays(&self) -> Vec<&Message> {
        let is_stray =
            |letter: &&Message| header(letter, "cause").contains("whose state is in shard");
        self.outputs["rejected"].iter().filter(is_stray).collect()
    }

    /// How the outputs differ from a batch computation without the [strays](Self::strays).
    pub fn differences(&self) -> Vec<String> {
        let id = |message: &Message| Id::of(message).expect("an ID");
        let mut input = Vec::from_iter(self.input);
        input.sort_by_key(|message| id(message));
        let strays = Vec::from_iter(self.strays().into_iter().map(id));

        let mut accounts = BTreeMap::<String, Account>::new();
        let mut lists = BTreeMap::<_, BTreeMap<String, Vec<String>>>::new();
        let mut sums = BTreeMap::<_, BTreeMap<String, u64>>::new();
        let mut add = |output, key, amount| {
            *sums.entry(output).or_default().entry(key).or_default() += amount
        };
        for message in input {
            let (Id { number, .. }, key) = (id(message), key_of(message));
            let flaw =
                flaw(number).filter(|it| self.refuses_long_results || *it != Flaw::LongResult);
            if flaw.is_some() || strays.contains(&id(message)) {
                let origin =
                    format!("{} {} {}", message.stream(), message.shard(), message.sequence());
                add("rejected", origin, 1);
                continue;
            }
            let account = accounts.entry(key.clone()).or_default();
            *account = account.with(number);
            add("spans", format!("{key} {}", EPOCH + i64::from(number / 100 * 100)), 1);
            add("words", word(number), number.into());
            lists.entry("accounts").or_default().entry(key).or_default().push(account.statement());
        }
        for account in accounts.values() {
            add("sizes", (account.count % 5).to_string(), account.count);
            add("digits", (account.last % 10).to_string(), 1);
        }

        let mut statements = BTreeMap::<_, Vec<_>>::new();
        for message in &self.outputs["accounts"] {
            statements
                .entry(key_of(message))
                .or_default()
                .push(message.text().expect("text").to_owned());
        }
        let tables = ["words", "sizes", "digits"].into_iter().take(self.version.into());
        let differences = tables.chain(["spans", "rejected"]).map(|output| {
            difference(output, &sums.remove(output).unwrap_or_default(), &self.numbers(output))
        });
        let expected = lists.remove("accounts").unwrap_or_default();
        differences.chain([difference("accounts", &expected, &statements)]).flatten().collect()
    }

    /// A table's last values, or the totals of what is to be written only once.
    fn numbers(&self, output: &str) -> BTreeMap<String, u64> {
        let mut numbers = BTreeMap::new();
        for message in &self.outputs[output] {
            let number = message.text().ok().and_then(|text| text.parse().ok()).unwrap_or(0);
            match output {
                "rejected" => {
                    let origin = ["stream", "shard", "sequence"]
                        .map(|part| header(message, &format!("origin.{part}")));
                    *numbers.entry(origin.join(" ")).or_default() += 1;
                }
                "spans" => {
                    let window = format!("{} {}", key_of(message), header(message, "window.start"));
                    *numbers.entry(window).or_default() += number;
                }
                _ => _ = numbers.insert(key_of(message), number),
            }
        }
        numbers.retain(|_, number| *number > 0);
        numbers
    }
}
