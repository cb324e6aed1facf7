//! What an application's topic of claims says, and its format.

use std::collections::{BTreeMap, HashMap};

/// One record. Its key is the format version, its kind and its names, with line feeds between.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Entry {
    /// The session may commit for the task until it is fenced.
    Claim { session: String, task: String },
    /// It never will again. This is the tombstone of the claim.
    Release { session: String, task: String },
    /// Who has last opened the task.
    Holder { task: String, holder: String },
    /// Release 0.9 is shut out of the task in the table topic with this identity; with an empty name,
    /// out of all tasks.
    Adopted { task: String, table: String },
}

impl Entry {
    pub(crate) fn encode(&self) -> (String, Option<&str>) {
        match self {
            Self::Claim { session, task } => (format!("1\nclaim\n{session}\n{task}"), Some("")),
            Self::Release { session, task } => (format!("1\nclaim\n{session}\n{task}"), None),
            Self::Holder { task, holder } => (format!("1\nholder\n{task}"), Some(holder)),
            Self::Adopted { task, table } => (format!("1\nadopted\n{task}"), Some(table)),
        }
    }

    /// `None` if a newer version or another program wrote it.
    pub(crate) fn decode(key: &[u8], value: Option<&[u8]>) -> Option<Self> {
        let value = value.map(str::from_utf8).transpose().ok()?;
        let key: Vec<_> = str::from_utf8(key).ok()?.split('\n').collect();
        Some(match (&key[..], value) {
            (&["1", "claim", session, task], Some(_)) => {
                Self::Claim { session: session.into(), task: task.into() }
            }
            (&["1", "claim", session, task], None) => {
                Self::Release { session: session.into(), task: task.into() }
            }
            (&["1", "holder", task], Some(holder)) => {
                Self::Holder { task: task.into(), holder: holder.into() }
            }
            (&["1", "adopted", task], Some(table)) => {
                Self::Adopted { task: task.into(), table: table.into() }
            }
            _ => return None,
        })
    }
}

/// The sum of the entries that have been read.
#[derive(Default)]
pub(crate) struct Ledger {
    /// The offset to go on from.
    pub(crate) next: u64,
    /// For each session, the tasks that it has not released, each with the offset of its claim.
    claims: BTreeMap<String, BTreeMap<String, u64>>,
    holders: HashMap<String, String>,
    adopted: HashMap<String, String>,
}

impl Ledger {
    pub(crate) fn add(&mut self, offset: u64, entry: Entry) {
        self.next = offset + 1;
        match entry {
            Entry::Claim { session, task } => {
                self.claims.entry(session).or_default().insert(task, offset);
            }
            Entry::Release { session, task } => {
                if let Some(tasks) = self.claims.get_mut(&session) {
                    tasks.remove(&task);
                    if tasks.is_empty() {
                        self.claims.remove(&session);
                    }
                }
            }
            Entry::Holder { task, holder } => _ = self.holders.insert(task, holder),
            Entry::Adopted { task, table } => _ = self.adopted.insert(task, table),
        }
    }

    /// The sessions that have claimed any of `tasks` before the offset `end`, and not released it.
    pub(super) fn claimants(&self, tasks: &[&str], end: u64) -> Vec<String> {
        let has_one = |claims: &BTreeMap<String, u64>| {
            tasks.iter().any(|&task| claims.get(task).is_some_and(|&offset| offset < end))
        };
        let found = self.claims.iter().filter(|(_, claims)| has_one(claims));
        found.map(|(session, _)| session.clone()).collect()
    }

    /// Forgets a session that has been fenced, and returns what tells the others so.
    pub(super) fn release_all(&mut self, session: &str) -> impl Iterator<Item = Entry> {
        let tasks = self.claims.remove(session).unwrap_or_default().into_keys();
        tasks.map(|task| Entry::Release { session: session.to_owned(), task })
    }

    pub(super) fn holder(&self, task: &str) -> Option<&str> {
        self.holders.get(task).map(String::as_str)
    }

    pub(crate) fn is_adopted(&self, task: &str, table: &str) -> bool {
        ["", task].iter().any(|&name| self.adopted.get(name).is_some_and(|known| known == table))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_entries_keep_their_meaning_and_newer_ones_are_refused() {
        let (session, task) = (String::from("5e55"), String::from("orders/7"));
        let (claim, release) = (
            Entry::Claim { session: session.clone(), task: task.clone() },
            Entry::Release { session, task: task.clone() },
        );
        for (entry, key, value) in [
            (claim, "1\nclaim\n5e55\norders/7", Some("")),
            (release, "1\nclaim\n5e55\norders/7", None),
            (Entry::Holder { task, holder: "h".into() }, "1\nholder\norders/7", Some("h")),
            (
                Entry::Adopted { task: "".into(), table: "0/s1".into() },
                "1\nadopted\n",
                Some("0/s1"),
            ),
        ] {
            assert_eq!(entry.encode(), (key.to_owned(), value));
            let decode = |key: &str| Entry::decode(key.as_bytes(), value.map(str::as_bytes));
            assert_eq!((decode(key), decode(&key.replacen('1', "2", 1))), (Some(entry), None));
        }
    }
}
