//! What the clients did and saw, in one file that they all append to.

use std::{
    fmt::{self, Write as _},
    fs::File,
    io::{self, Read, Write},
    path::Path,
    str::FromStr,
};

use anyhow::Context;
use sea_streamer::{Message, Record, Sequence};

const KEYS_PER_SENDER: u32 = 16;

/// A message or a transaction. Each start of a client is a new sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id {
    pub sender: u32,
    pub number: u32,
}

impl Id {
    pub fn key(self) -> (u32, u32) {
        (self.sender, self.number % KEYS_PER_SENDER)
    }

    pub fn record(self) -> Record {
        let (sender, key) = self.key();
        Record::new(self.to_string()).with_key(format!("{sender}/{key}"))
    }

    pub fn of(message: &Message) -> anyhow::Result<Self> {
        message.text()?.parse()
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.sender, self.number)
    }
}

impl FromStr for Id {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (sender, number) = text.split_once('.').context("not a message of ours")?;
        Ok(Self { sender: sender.parse()?, number: number.parse()? })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    /// Recorded before the message is sent.
    Send(Id),
    /// With its shard and, if the receipt has one, its sequence.
    Receipt(Id, u32, Option<Sequence>),
    /// Recorded before the transaction is begun.
    Begin(Id),
    Commit(Id),
    /// The message or transaction is said not to have been written.
    Abort(Id),
    /// Recorded before the message is acknowledged.
    Deliver(Id),
    /// A consumer has committed its positions, of which this message was the last.
    StorePosition(Id),
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Send(id) => write!(f, "send {id}"),
            Self::Receipt(id, shard, Some(sequence)) => {
                write!(f, "receipt {id} {shard} {sequence}")
            }
            Self::Receipt(id, shard, None) => write!(f, "receipt {id} {shard}"),
            Self::Begin(id) => write!(f, "begin {id}"),
            Self::Commit(id) => write!(f, "commit {id}"),
            Self::Abort(id) => write!(f, "abort {id}"),
            Self::Deliver(id) => write!(f, "deliver {id}"),
            Self::StorePosition(id) => write!(f, "position {id}"),
        }
    }
}

impl Event {
    fn parse(line: &str) -> Option<Self> {
        let mut words = line.split(' ');
        let (kind, id) = (words.next()?, words.next()?.parse().ok()?);
        Some(match kind {
            "send" => Self::Send(id),
            "receipt" => {
                let shard = words.next()?.parse().ok()?;
                Self::Receipt(id, shard, words.next().map(str::parse).transpose().ok()?)
            }
            "begin" => Self::Begin(id),
            "commit" => Self::Commit(id),
            "abort" => Self::Abort(id),
            "deliver" => Self::Deliver(id),
            "position" => Self::StorePosition(id),
            _ => return None,
        })
    }
}

pub struct Recorder(File);

impl Recorder {
    pub fn open(path: &Path) -> io::Result<Self> {
        File::options().append(true).open(path).map(Self)
    }

    /// Each line has a mark at its end and a break before it, so a kill can spoil only its own.
    pub fn record(&self, events: impl IntoIterator<Item = Event>) -> io::Result<()> {
        let mut text = String::new();
        events.into_iter().for_each(|event| _ = write!(text, "\n{event};"));
        (&self.0).write_all(text.as_bytes())
    }
}

/// Follows the file as it grows.
pub struct History {
    file: File,
    unread: String,
    pub events: Vec<Event>,
}

impl History {
    pub fn create(path: &Path) -> io::Result<Self> {
        File::create(path)?;
        Ok(Self { file: File::open(path)?, unread: String::new(), events: Vec::new() })
    }

    pub fn catch_up(&mut self) -> anyhow::Result<()> {
        self.file.read_to_string(&mut self.unread)?;
        let whole = self.unread.rfind(';').map_or(0, |mark| mark + 1);
        for line in self.unread[..whole].lines().filter_map(|line| line.strip_suffix(';')) {
            self.events.push(Event::parse(line).with_context(|| format!("{line:?} is no event"))?);
        }
        self.unread.drain(..whole);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kill_at_any_byte_spoils_only_its_own_line() {
        let id = Id { sender: 12, number: 345 };
        let events = [
            Event::Send(id),
            Event::Receipt(id, 3, Some(Sequence::pair(17, 20))),
            Event::Receipt(id, 3, None),
            Event::Begin(id),
            Event::Commit(id),
            Event::Abort(id),
            Event::Deliver(id),
            Event::StorePosition(id),
        ];
        let (file, torn) = (tempfile::NamedTempFile::new().unwrap(), "\nreceipt 12.345 3 17-20");
        for length in 0..=torn.len() {
            let mut history = History::create(file.path()).unwrap();
            let recorder = Recorder::open(file.path()).unwrap();
            recorder.record(events).unwrap();
            (&recorder.0).write_all(&torn.as_bytes()[..length]).unwrap();
            history.catch_up().unwrap();
            recorder.record(events).unwrap();
            history.catch_up().unwrap();
            assert_eq!(history.events, [events, events].concat());
        }
    }
}
