//! Topics' settings. One connection remembers them for all of its producers and tasks.

mod creation;
mod internal;
mod requests;
mod setting;
mod settings;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

pub(crate) use creation::NewTopic;
pub(crate) use internal::Role;
use parking_lot::Mutex;
use rdkafka::error::RDKafkaErrorCode as Code;
use requests::Refusal;
use sea_streamer_types::{Error, ErrorKind, Result, StreamName};
pub(crate) use setting::Setting;
pub(crate) use settings::TopicSettings;

use crate::{
    client::{Fetcher, retry_blocking},
    config::Config,
};

/// How old a topic's settings may be while it is in use, and when something is opened on it.
pub(crate) const WHILE_IN_USE: Duration = Duration::from_secs(60);
pub(crate) const ON_OPENING: Duration = Duration::from_secs(5);
const REMEMBERED_TOPICS: usize = 100_000;

#[derive(Clone)]
pub(crate) enum Described {
    Known(Arc<TopicSettings>),
    /// The user may not ask, or the server cannot answer.
    Withheld(Error),
}

pub(crate) struct Topics {
    pub(crate) control: Arc<Fetcher>,
    memories: Mutex<HashMap<StreamName, Arc<Memory>>>,
}

/// What is remembered of one topic.
#[derive(Default)]
pub(crate) struct Memory {
    /// Locked during the request, so that tasks that open together share one.
    described: tokio::sync::Mutex<Option<(Described, Instant)>>,
    /// Keeps a task from going on while another is still mending the topic.
    checking: tokio::sync::Mutex<()>,
    done: Mutex<HashSet<String>>,
}

impl Memory {
    /// Whether this is the first call with `key`.
    pub(crate) fn is_first(&self, key: &str) -> bool {
        self.done.lock().insert(key.to_owned())
    }
}

impl Topics {
    pub(crate) fn new(control: Arc<Fetcher>) -> Arc<Self> {
        Arc::new(Self { control, memories: Mutex::default() })
    }

    pub(crate) fn config(&self) -> &Arc<Config> {
        &self.control.config
    }

    pub(crate) fn memory(&self, topic: &StreamName) -> Arc<Memory> {
        let mut memories = self.memories.lock();
        if memories.len() > REMEMBERED_TOPICS {
            memories.clear();
        }
        memories.entry(topic.clone()).or_default().clone()
    }

    /// For a topic that has been deleted or made anew.
    pub(crate) fn forget(&self, topic: &StreamName) {
        self.memories.lock().remove(topic);
    }

    pub(crate) async fn exists(&self, topic: &StreamName) -> Result<bool> {
        let (control, topic) = (self.control.clone(), topic.clone());
        self.config().blocking(move || Ok(control.shard_count(&topic)?.is_some())).await
    }

    /// The topic's settings as they were at most `max_age` ago.
    pub(crate) async fn settings(
        &self,
        topic: &StreamName,
        max_age: Duration,
    ) -> Result<Described> {
        let memory = self.memory(topic);
        let mut known = memory.described.lock().await;
        if let Some((described, asked)) = &*known
            && asked.elapsed() < max_age
        {
            return Ok(described.clone());
        }
        let (control, topic) = (self.control.clone(), topic.clone());
        let described = match self.config().blocking(move || describe(&control, &topic)).await {
            Ok(settings) => Described::Known(Arc::new(settings)),
            Err(error) if error.is_retryable() || error.kind() == ErrorKind::NotFound => {
                return Err(error);
            }
            Err(error) => Described::Withheld(error),
        };
        *known = Some((described.clone(), Instant::now()));
        Ok(described)
    }

    /// For a topic that one broker has told of, and another may not have heard of yet.
    pub(crate) async fn settings_of_existing(
        &self,
        topic: &StreamName,
        max_age: Duration,
    ) -> Result<Described> {
        let started = Instant::now();
        loop {
            match self.settings(topic, max_age).await {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    if started.elapsed() >= self.config().timeout {
                        return Err(error.with_retryable(true));
                    }
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
                result => return result,
            }
        }
    }

    async fn set(&self, topic: &StreamName, setting: &Setting) -> Result<()> {
        let (control, name, setting) = (self.control.clone(), topic.clone(), setting.clone());
        self.config()
            .blocking(move || {
                let config = &control.config;
                retry_blocking(config.timeout, || {
                    requests::set(&control, &name, &setting, config.timeout)
                        .map_err(|refusal| refusal.into_error(config, "change the topic", &name))
                })?;
                // The controller answers before the brokers have heard of the change.
                _ = retry_blocking(config.timeout, || {
                    if describe(&control, &name)?.text(setting.name) == setting.value {
                        return Ok(());
                    }
                    Err(config.refusal("see the topic changed", Code::OperationTimedOut))
                });
                Ok(())
            })
            .await?;
        *self.memory(topic).described.lock().await = None;
        Ok(())
    }
}

fn describe(control: &Fetcher, topic: &StreamName) -> Result<TopicSettings> {
    let config = &control.config;
    // This also tells the client of a controller that is alive, which is where the request goes.
    if control.shard_count(topic)?.is_none() {
        return Err(config.address.no_such_stream(topic));
    }
    let doing = "read the topic's settings (DescribeConfigs)";
    let entries = requests::describe(control, topic, config.timeout);
    entries.map(TopicSettings::new).map_err(|refusal| refusal.into_error(config, doing, topic))
}

impl Refusal {
    fn into_error(self, config: &Config, doing: &str, topic: &StreamName) -> Error {
        let error = config.refusal(doing, self.code).with_stream(topic);
        if self.reason.is_empty() {
            return error;
        }
        error.with_source(format!("{:?}: {}", self.code, self.reason))
    }
}

impl Config {
    /// What an operator runs to change a topic.
    pub(crate) fn command_to_set(&self, topic: &StreamName, setting: &Setting) -> String {
        let brokers = self.properties.get("bootstrap.servers").map_or("", String::as_str);
        format!(
            "`kafka-configs.sh --bootstrap-server {brokers} --alter --topic {topic} --add-config {setting}`"
        )
    }
}
