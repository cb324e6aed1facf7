//! The settings that table, claims and repartition topics need, and what is done about a topic that lacks them.

use std::time::Duration;

use sea_streamer_types::{ErrorKind, Result, StreamName};

use super::{Described, NewTopic, Setting, TopicSettings, Topics, creation::MODEST_SEGMENT};
use crate::config::Config;

/// Kafka's own default, which a broker's may differ from.
const DELETIONS_KEPT: Duration = Duration::from_secs(86_400);
/// A reading of the table must end before the deletions that it has yet to reach are forgotten.
const DELETIONS_KEPT_AT_LEAST: Duration = Duration::from_secs(3600);
/// The open segment is never compacted, and whoever opens a task has to read it.
const TABLE_SEGMENT: u64 = 8 << 20;
const CLAIMS_SEGMENT: u64 = 1 << 20;
const DEFAULT_MAX_MESSAGE_BYTES: usize = 1_048_588;
/// More than a batch adds to the one message in it.
const BATCH_OVERHEAD: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Table,
    Claims,
    Repartition,
}

/// What is done about a flaw that stays.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Severity {
    Ignore,
    /// For harm that is reported if it comes about.
    Warn,
    /// For harm that nobody would notice.
    Refuse,
}

struct Flaw {
    fix: Setting,
    may_be_mended: bool,
    severity: Severity,
    harm: &'static str,
}

/// The `max.message.bytes` that the URL's `message.max.bytes` calls for, if it has one.
fn message_limit(config: &Config) -> Option<usize> {
    let is_given = config.properties.contains_key("message.max.bytes");
    is_given.then(|| config.max_message_bytes + BATCH_OVERHEAD)
}

impl Role {
    pub(crate) fn new_topic(self, partitions: u32, config: &Config) -> NewTopic {
        let (policy, mut wanted, segment) = match self {
            Self::Table => {
                let kept = Setting::new("delete.retention.ms", DELETIONS_KEPT.as_millis());
                ("compact", vec![kept], TABLE_SEGMENT)
            }
            Self::Claims => ("compact", Vec::new(), CLAIMS_SEGMENT),
            // Trimming frees the disk a segment at a time.
            Self::Repartition => {
                let unlimited =
                    ["retention.ms", "retention.bytes"].map(|name| Setting::new(name, -1));
                ("delete", unlimited.into(), MODEST_SEGMENT)
            }
        };
        let limit = message_limit(config).map(|limit| limit.max(DEFAULT_MAX_MESSAGE_BYTES));
        wanted.extend(limit.map(|limit| Setting::new("max.message.bytes", limit)));
        NewTopic {
            partitions: Some(partitions),
            required: vec![Setting::new("cleanup.policy", policy)],
            wanted,
            segment_bytes: Some(segment),
            ..NewTopic::default()
        }
    }

    fn flaws(self, settings: &TopicSettings, message_limit: Option<usize>) -> Vec<Flaw> {
        let mut flaws = match self {
            Self::Table => flaws_of_table(settings),
            Self::Claims => {
                return expiry(settings, "a task could have two holders").into_iter().collect();
            }
            Self::Repartition => flaws_of_repartition(settings),
        };
        if let Some((limit, needed)) = settings.max_batch_bytes().zip(message_limit)
            && limit < needed
        {
            flaws.push(Flaw {
                fix: Setting::new("max.message.bytes", needed),
                may_be_mended: true,
                severity: Severity::Warn,
                harm: "it would refuse messages that the URL's message.max.bytes allows",
            });
        }
        flaws
    }
}

/// Rows may be gone already, so somebody has to know.
fn expiry(settings: &TopicSettings, harm: &'static str) -> Option<Flaw> {
    let is_limited = settings.max_age().is_some() || settings.max_bytes().is_some();
    (is_limited || settings.deletes() && !settings.compacts()).then(|| Flaw {
        fix: Setting::new("cleanup.policy", "compact"),
        may_be_mended: false,
        severity: Severity::Refuse,
        harm,
    })
}

fn flaws_of_table(settings: &TopicSettings) -> Vec<Flaw> {
    let mut flaws = Vec::from_iter(expiry(settings, "the application's state would expire"));
    let Some(kept) = settings.deletions_kept() else { return flaws };
    // The horizon is worked out from this setting, and would promise deletions that are already
    // forgotten if the setting rose. So it is pinned at the value that it has had, and never raised.
    if !settings.is_own("delete.retention.ms") {
        flaws.push(Flaw {
            fix: Setting::new("delete.retention.ms", kept.as_millis()),
            may_be_mended: true,
            severity: Severity::Ignore,
            harm: "it follows the broker's default",
        });
    }
    if kept < DELETIONS_KEPT_AT_LEAST {
        flaws.push(Flaw {
            fix: Setting::new("delete.retention.ms", DELETIONS_KEPT.as_millis()),
            may_be_mended: false,
            severity: Severity::Warn,
            harm: "a restore that takes longer could bring deleted rows back (when you raise it, \
                   remove the state_dir of each instance that is stopped)",
        });
    }
    flaws
}

/// What the topic has from the broker is mended. What an operator has set on it is theirs to change.
fn flaws_of_repartition(settings: &TopicSettings) -> Vec<Flaw> {
    let mut flaws = Vec::new();
    if settings.compacts() {
        flaws.push(Flaw {
            fix: Setting::new("cleanup.policy", "delete"),
            may_be_mended: !settings.is_own("cleanup.policy"),
            severity: Severity::Refuse,
            harm: "compaction would remove records before they are read",
        });
    }
    for name in ["retention.ms", "retention.bytes"] {
        if settings.limit(name).is_some() {
            flaws.push(Flaw {
                fix: Setting::new(name, -1),
                may_be_mended: !settings.is_own(name),
                severity: Severity::Warn,
                harm: "records that the application is late to read would be lost",
            });
        }
    }
    flaws
}

impl Topics {
    /// Mends, warns of or refuses the settings of an existing topic, as they were at most `max_age`
    /// ago. Each is mended or warned of once.
    pub(crate) async fn check(
        &self,
        topic: &StreamName,
        role: Role,
        max_age: Duration,
    ) -> Result<()> {
        let (config, memory) = (self.config(), self.memory(topic));
        let _alone = memory.checking.lock().await;
        let settings = match self.settings_of_existing(topic, max_age).await? {
            Described::Known(settings) => settings,
            Described::Withheld(why) => {
                if memory.is_first("unchecked") {
                    let harm = match role {
                        Role::Table => {
                            "keeps its rows, and local state is rebuilt whenever a task is opened"
                        }
                        // The warning for the table says all that there is to do.
                        Role::Claims => return Ok(()),
                        Role::Repartition => "keeps records until they are read",
                    };
                    tracing::warn!("it is not known whether an internal topic {harm}: {why}");
                }
                return Ok(());
            }
        };
        for flaw in role.flaws(&settings, message_limit(config)) {
            let Flaw { fix, harm, .. } = &flaw;
            let is_new = memory.is_first(&fix.to_string());
            if is_new && flaw.may_be_mended {
                match self.set(topic, fix).await {
                    Ok(()) => {
                        tracing::info!("topic {topic:?} now has {fix}");
                        continue;
                    }
                    Err(error) => tracing::debug!("{error}"),
                }
            }
            let problem = || {
                let (name, value) = (fix.name, settings.text(fix.name));
                let command = config.command_to_set(topic, fix);
                format!("topic {topic:?} has {name}={value}, so {harm}; run {command}")
            };
            match flaw.severity {
                Severity::Refuse => return Err(config.address.error(ErrorKind::Config, problem())),
                Severity::Warn if is_new => tracing::warn!("{}", problem()),
                Severity::Warn | Severity::Ignore => {}
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_flaws(role: Role, broker: &str, topic: &str, expected: &[&str]) {
        let text = |flaw: &Flaw| {
            let mend = if flaw.may_be_mended { "mend or " } else { "" };
            format!("{mend}{:?} {}", flaw.severity, flaw.fix)
        };
        let flaws = role.flaws(&TopicSettings::with(broker, topic), None);
        assert_eq!(flaws.iter().map(text).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_table_is_refused_only_if_it_can_lose_rows_or_is_never_compacted() {
        let table = |settings: &str, expected| {
            assert_flaws(
                Role::Table,
                "",
                &format!("{settings} delete.retention.ms=7200000"),
                expected,
            )
        };
        let refused = &["Refuse cleanup.policy=compact"];
        table("cleanup.policy=compact", &[]);
        table("cleanup.policy=compact,delete retention.ms=-1", &[]);
        table("cleanup.policy=compact,delete", refused);
        table("cleanup.policy=compact,delete retention.ms=-1 retention.bytes=9", refused);
        table("retention.ms=-1", refused);
    }

    #[test]
    fn the_retention_of_deletions_is_pinned_and_never_raised() {
        let expected =
            ["mend or Ignore delete.retention.ms=5", "Warn delete.retention.ms=86400000"];
        assert_flaws(Role::Table, "delete.retention.ms=5", "cleanup.policy=compact", &expected);
    }

    #[test]
    fn a_repartitioning_keeps_what_an_operator_has_set_on_it() {
        let role = Role::Repartition;
        assert_flaws(role, "", "", &["mend or Warn retention.ms=-1"]);
        assert_flaws(role, "", "retention.ms=-1 retention.bytes=9", &["Warn retention.bytes=-1"]);
        let expected = ["mend or Refuse cleanup.policy=delete"];
        assert_flaws(role, "cleanup.policy=compact retention.ms=-1", "", &expected);
    }
}
