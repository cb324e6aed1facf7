//! Membership of a Kafka consumer group, held by a client that fetches nothing.
//!
//! Its own thread polls it, so a slow handler never costs the membership, and a revocation can wait
//! for acknowledgements without blocking inside the rebalance callback.

use std::{
    collections::{BTreeSet, HashSet},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;
use rdkafka::{
    Offset, TopicPartitionList,
    consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, RebalanceProtocol},
    error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code},
    types::RDKafkaRespErr,
};
use sea_streamer_types::{
    Error, ErrorKind, Result, ShardId, StreamName,
    backend::{Change, Cursor, Membership, OnLoss, Subscription, async_trait},
    internal::Threads,
};
use tokio::sync::{mpsc, oneshot};

use crate::{
    client::{LogContext, OffThread, forwards_to_log_context, spawn, threads},
    commits::commit_list,
    config::Config,
    error::{is_unknown_topic, kind},
    ffi,
    ffi::list,
    offsets::{list_of, partitions, shards_in},
};

/// A member makes one call at a time, but those that it has given up may still be waiting.
const CALLS_AT_ONCE: usize = 4;

type Client = BaseConsumer<Rebalancer>;

pub(crate) struct Member {
    config: Arc<Config>,
    threads: Threads,
    /// The polling thread keeps it. Dropping it is what leaves the group: rdkafka closes every consumer
    /// then, and logs an error for one that is closed already.
    client: Weak<OffThread<Client>>,
    /// Closing this is what tells the polling thread to leave the group.
    changes: mpsc::Receiver<Result<Change>>,
    left: oneshot::Receiver<()>,
    topics: BTreeSet<StreamName>,
}

struct Rebalancer {
    log_context: LogContext,
    changes: mpsc::Sender<Result<Change>>,
    shards: Mutex<Shards>,
    on_loss: Mutex<Option<OnLoss>>,
    /// From now on only the client's destructor polls it.
    is_closing: AtomicBool,
    /// Dropped once the group is left, and with the client at the latest.
    leaving: Mutex<Option<oneshot::Sender<()>>>,
}

#[derive(Default)]
struct Shards {
    owned: HashSet<ShardId>,
    /// The revocation that the group is waiting for us to complete.
    revoking: Vec<ShardId>,
}

forwards_to_log_context!(Rebalancer);

impl ConsumerContext for Rebalancer {
    fn rebalance(&self, client: &Client, event: RDKafkaRespErr, list: &mut TopicPartitionList) {
        let shards = shards_in(list);
        if event == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS {
            self.shards.lock().owned.extend(shards.iter().cloned());
            report(assign(client, &shards));
            self.tell(Change::Assigned, shards);
        } else if client.assignment_lost() || self.changes.is_closed() || shards.is_empty() {
            let mut ours = self.shards.lock();
            for shard in &shards {
                ours.owned.remove(shard);
            }
            drop(ours);
            self.on_loss.lock().iter().for_each(|stop| stop(&shards));
            self.tell(Change::Lost, shards.clone());
            // Unassigning joins again, which would let a commit from before the loss through.
            while !shards.is_empty() && self.has_unheard_changes() {
                std::thread::sleep(Duration::from_millis(5));
            }
            report(unassign(client, &shards));
            if self.is_closing.load(SeqCst) {
                self.finish_closing(client);
            }
        } else {
            self.shards.lock().revoking.extend(shards.iter().cloned());
            self.tell(Change::Revoking, shards);
        }
    }
}

impl Rebalancer {
    fn tell(&self, change: fn(Vec<ShardId>) -> Change, shards: Vec<ShardId>) {
        if !shards.is_empty() {
            _ = self.changes.blocking_send(Ok(change(shards)));
        }
    }

    /// The destructor would look only every 100 ms, and then wait for the client's threads.
    fn finish_closing(&self, client: &Client) {
        while !client.closed() {
            client.poll(Duration::from_millis(5));
        }
        self.leaving.lock().take();
    }

    fn has_unheard_changes(&self) -> bool {
        !self.changes.is_closed() && self.changes.capacity() < self.changes.max_capacity()
    }
}

fn report(result: KafkaResult<()>) {
    if let Err(error) = result {
        tracing::warn!("a step of a Kafka rebalance failed: {error}");
    }
}

fn assign(client: &Client, shards: &[ShardId]) -> KafkaResult<()> {
    let at_end = list(shards.iter().map(|shard| (shard, Offset::End)));
    match client.rebalance_protocol() {
        RebalanceProtocol::Cooperative => client.incremental_assign(&at_end)?,
        _ => client.assign(&at_end)?,
    }
    client.pause(&at_end)
}

fn unassign(client: &Client, shards: &[ShardId]) -> KafkaResult<()> {
    match client.rebalance_protocol() {
        RebalanceProtocol::Cooperative => client.incremental_unassign(&list_of(shards)),
        _ => client.unassign(),
    }
}

/// Completes the pending revocation, if all of its shards have been given up.
fn finish_revocation(client: &Client, released: impl Fn(&ShardId) -> bool) {
    let mut shards = client.context().shards.lock();
    shards.owned.retain(|shard| !released(shard));
    if !shards.revoking.is_empty()
        && !shards.revoking.iter().any(|shard| shards.owned.contains(shard))
    {
        let revoked = std::mem::take(&mut shards.revoking);
        drop(shards);
        report(unassign(client, &revoked));
    }
}

fn keep_polling(client: &Client, config: &Config) {
    let changes = &client.context().changes;
    while !changes.is_closed() {
        let Some(Err(error)) = client.poll(Duration::from_millis(100)) else { continue };
        let code = error.rdkafka_error_code().unwrap_or(Code::Unknown);
        let is_final = matches!(error, KafkaError::MessageConsumptionFatal(_))
            || matches!(kind(code), ErrorKind::Config | ErrorKind::Fenced | ErrorKind::Unsupported)
            || matches!(
                code,
                Code::GroupAuthorizationFailed
                    | Code::TopicAuthorizationFailed
                    | Code::GroupMaxSizeReached
            );
        if is_final {
            let doing = match code {
                Code::InvalidSessionTimeout => {
                    "join with this lease=, which must be within the broker's \
                     group.min.session.timeout.ms and group.max.session.timeout.ms"
                }
                _ => "join the group",
            };
            _ = changes.blocking_send(Err(config.failure(doing, error)));
        }
    }
    finish_revocation(client, |_| true);
    client.context().is_closing.store(true, SeqCst);
}

fn stopped() -> Error {
    Error::new(ErrorKind::Closed, "the group member has stopped")
}

impl Member {
    pub(crate) async fn join(config: Arc<Config>, subscription: &Subscription) -> Result<Self> {
        let settings = config.for_membership(subscription)?;
        let threads = threads(CALLS_AT_ONCE)?;
        config
            .clone()
            .blocking(move || {
                let (sender, changes) = mpsc::channel(64);
                let (leaving, left) = oneshot::channel();
                let context = Rebalancer {
                    log_context: LogContext::default(),
                    changes: sender,
                    shards: Mutex::default(),
                    on_loss: Mutex::default(),
                    is_closing: AtomicBool::new(false),
                    leaving: Mutex::new(Some(leaving)),
                };
                let polled = Arc::new(config.client::<_, Client>(&settings, context, |_| {})?);
                let (client, its_config) = (Arc::downgrade(&polled), config.clone());
                spawn(move || keep_polling(&polled, &its_config))?;
                Ok(Self { config, threads, client, changes, left, topics: BTreeSet::new() })
            })
            .await
    }

    fn client(&self) -> Result<Arc<OffThread<Client>>> {
        self.client.upgrade().ok_or_else(stopped)
    }
}

#[async_trait]
impl Membership for Member {
    async fn offer(&mut self, shards: &[ShardId]) -> Result<()> {
        let topics: BTreeSet<_> = shards.iter().map(|shard| shard.stream().clone()).collect();
        let (client, config, wanted) = (self.client()?, self.config.clone(), topics.clone());
        let is_new = topics != self.topics;
        self.threads
            .run(move || {
                if is_new {
                    let names: Vec<_> = wanted.iter().map(StreamName::as_str).collect();
                    return client
                        .subscribe(&names)
                        .map_err(|error| config.failure("subscribe", error));
                }
                // Fresh metadata is what makes the group's leader notice new partitions.
                wanted
                    .iter()
                    .try_for_each(|topic| partitions(client.client(), &config, topic).map(drop))
            })
            .await?;
        self.topics = topics;
        Ok(())
    }

    async fn changed(&mut self) -> Result<Change> {
        self.changes.recv().await.ok_or_else(stopped)?
    }

    fn on_loss(&mut self, stop: OnLoss) {
        if let Some(client) = self.client.upgrade() {
            *client.context().on_loss.lock() = Some(stop);
        }
    }

    async fn commit(&mut self, positions: &[(ShardId, Cursor)]) -> Result<bool> {
        let (client, config, mut positions) =
            (self.client()?, self.config.clone(), positions.to_vec());
        self.threads
            .run(move || {
                // The broker checks that we are a member, but not that the partition is ours.
                let shards = client.context().shards.lock();
                let asked = positions.len();
                positions.retain(|(shard, _)| shards.owned.contains(shard));
                drop(shards);
                if positions.is_empty() {
                    return Ok(false);
                }
                let cluster = ffi::cluster_id(client.client(), config.timeout);
                let list = commit_list(&positions, cluster.as_deref());
                let Err(error) = client.commit(&list, CommitMode::Sync) else {
                    return Ok(positions.len() == asked);
                };
                match error.rdkafka_error_code() {
                    Some(Code::UnknownMemberId | Code::AssignmentLost) => Ok(false),
                    Some(code) if is_unknown_topic(code) => Ok(false),
                    Some(Code::IllegalGeneration | Code::StaleMemberEpoch) => {
                        Err(config.failure("commit", error).with_retryable(true))
                    }
                    _ => Err(config.failure("commit", error)),
                }
            })
            .await
    }

    async fn release(&mut self, shards: &[ShardId]) -> Result<()> {
        let (client, shards) = (self.client()?, HashSet::<_>::from_iter(shards.iter().cloned()));
        self.threads
            .run(move || {
                let revoking =
                    HashSet::<_>::from_iter(client.context().shards.lock().revoking.clone());
                finish_revocation(&client, |shard| {
                    shards.contains(shard) && revoking.contains(shard)
                });
                Ok(())
            })
            .await
    }

    async fn leave(&mut self) -> Result<()> {
        self.changes.close();
        _ = (&mut self.left).await;
        Ok(())
    }
}
