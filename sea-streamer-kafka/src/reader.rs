//! Reads partitions, and delivers nothing from a cursor that no longer belongs to its partition.
//!
//! A steady reader sends no request for that. It does two things:
//! - After its client has had metadata, the topics' IDs are looked up before anything more is delivered.
//! - Each partition is fetched from the message before its cursor, which is compared, and that is done
//!   again after each new connection. A log that a new leader cuts short, librdkafka notices by itself.
//!
//! What looks wrong then is [checked](Kafka::check), which decides.

use std::time::{Duration, Instant};

use sea_streamer_types::{
    Loss, Result,
    backend::{Fetched, Reader, Subscription, Want, async_trait},
    internal::Limits,
};

use crate::{
    Kafka, assignment::Assignment, identity::Identities, inbox::Failure, lookout::Lookout,
    offsets::NEWS_SPREADS_IN, probe,
};

/// How long after its last event the client is asked whether it has passed a gap.
const SETTLING: Duration = Duration::from_millis(20);
const PROBE_AFTER: Duration = Duration::from_secs(2);
const LEAST_PATIENCE: Duration = Duration::from_millis(250);
const RENEW_AFTER: Duration = Duration::from_secs(4);
const RENEW_AFTER_AT_MOST: Duration = Duration::from_secs(120);

pub(crate) struct KafkaReader {
    kafka: Kafka,
    group: String,
    prefetch: usize,
    assignment: Assignment,
    lookout: Lookout,
    topics: Identities,
    /// The client may know of newer topics than these.
    doubts_topics: bool,
    looked_up: Instant,
    /// When a cursor may last have been tied to a topic that some broker has yet to hear of.
    met_topic: Instant,
    renewed: Instant,
    renew_after: Duration,
    may_have_passed_gaps: bool,
    looked_for_gaps: Instant,
}

impl KafkaReader {
    pub(crate) async fn open(kafka: Kafka, subscription: &Subscription) -> Result<Self> {
        let (group, prefetch) = (&subscription.group, Limits::of(subscription).prefetch);
        // The only answer so far may have waited for a connection, and the client's fetch size is for good.
        if let Some(topic) = subscription.streams.first().cloned()
            && kafka.config.distance.factor() > 1
        {
            let control = kafka.control.clone();
            _ = kafka.config.blocking(move || control.shard_count(&topic)).await;
        }
        let (fetcher, now) = (kafka.reading_client(group, prefetch).await?, Instant::now());
        kafka.share_client(group, &fetcher);
        Ok(Self {
            group: group.clone(),
            prefetch,
            lookout: Lookout::new(fetcher.clone(), kafka.statistics.clone()),
            assignment: Assignment::new(fetcher, kafka.statistics.is_some())?,
            kafka,
            topics: Identities::default(),
            doubts_topics: false,
            looked_up: now,
            met_topic: now,
            renewed: now,
            renew_after: RENEW_AFTER,
            may_have_passed_gaps: false,
            looked_for_gaps: now,
        })
    }

    /// Returns whether partitions were restarted, which voids what has just been taken from them.
    fn heed_signs(&mut self) -> bool {
        let signs = self.lookout.take_signs();
        self.doubts_topics |= signs.has_metadata || signs.has_connected;
        signs.has_connected && self.assignment.restart_begun()
    }

    fn awaits_partitions(&self, wants: &[Want]) -> bool {
        self.looked_up.elapsed() >= PROBE_AFTER
            && wants.iter().any(|want| !self.topics.has(&want.shard))
    }

    /// Brings the topics up to date. Returns whether each has the ID that it had.
    async fn look_up(&mut self, wants: &[Want]) -> Result<bool> {
        let (control, asked) = (self.kafka.control.clone(), wants.to_vec());
        let found = self
            .kafka
            .config
            .blocking(move || control.topics(asked.iter().map(|want| &want.shard)))
            .await?;
        let are_same = !found.conflict_with(&self.topics);
        if !are_same {
            self.assignment.restart_begun();
        }
        if wants.iter().any(|want| !self.topics.has(&want.shard) && found.has(&want.shard)) {
            self.met_topic = Instant::now();
        }
        // Topics that are not wanted now have to be looked up when they are.
        if std::mem::take(&mut self.doubts_topics) {
            self.topics = Identities::default();
        }
        self.topics.extend(found);
        self.looked_up = Instant::now();
        Ok(are_same)
    }

    fn is_misplaced(&self, want: &Want) -> bool {
        self.topics.lacks(&want.shard, want.from)
    }

    fn is_suspect(&self, want: &Want) -> bool {
        self.assignment.suspects.contains(&want.shard) || self.is_misplaced(want)
    }

    /// Checks the cursors that look wrong. `None` if none does.
    async fn find_losses(&mut self, wants: &[Want]) -> Result<Option<Vec<Fetched>>> {
        let suspects = wants.iter().enumerate().filter(|(_, want)| self.is_suspect(want));
        let (places, cursors): (Vec<_>, Vec<_>) =
            suspects.map(|(place, want)| (place, (want.shard.clone(), want.from))).unzip();
        let mut losses = Vec::new();
        if !cursors.is_empty() {
            // A group takes a deleted topic from its members, so the report must not wait for long.
            let patience = NEWS_SPREADS_IN.saturating_sub(self.met_topic.elapsed());
            let all = self.kafka.check(&cursors, patience.max(LEAST_PATIENCE)).await?;
            for ((place, (shard, at)), checked) in places.into_iter().zip(&cursors).zip(all) {
                let trimmed = (at.next < checked.first.next).then_some(Loss::Trimmed(None));
                if let Some(loss) = checked.loss.or(trimmed) {
                    let error = self.kafka.config.address.loss(shard, loss);
                    losses.push(Fetched::Lost(place, checked.first, error));
                    self.met_topic = Instant::now();
                }
            }
            self.doubts_topics = true;
        }
        for shard in std::mem::take(&mut self.assignment.suspects) {
            self.assignment.restart(&shard);
        }
        cursors.iter().for_each(|(shard, _)| self.assignment.restart(shard));
        Ok((!cursors.is_empty()).then_some(losses))
    }

    /// librdkafka ignores a leader whose epoch is below one that it has seen, as a restored or recreated
    /// partition's can be. It then asks for metadata for ever, and only a new client gets on.
    async fn renew_if_stuck(&mut self, wants: &[Want]) -> Result<()> {
        if self.renewed.elapsed() > 2 * RENEW_AFTER_AT_MOST {
            self.renew_after = RENEW_AFTER;
        }
        let is_stuck = self.lookout.restless_for() >= self.renew_after
            && self.renewed.elapsed() >= self.renew_after;
        let Some(want) = wants.first().filter(|_| is_stuck) else { return Ok(()) };
        self.renewed = Instant::now();
        self.renew_after = RENEW_AFTER_AT_MOST.min(2 * self.renew_after);
        let fetcher = self.kafka.reading_client(&self.group, self.prefetch).await?;
        // The old client may know brokers that are up while those in the URL are down.
        let (new, topic) = (fetcher.clone(), want.shard.stream().clone());
        if self.kafka.config.blocking(move || new.shard_count(&topic)).await.is_ok() {
            self.kafka.share_client(&self.group, &fetcher);
            self.lookout = Lookout::new(fetcher.clone(), self.kafka.statistics.clone());
            self.assignment = Assignment::new(fetcher, self.kafka.statistics.is_some())?;
            self.doubts_topics = true;
        }
        Ok(())
    }

    fn passed_gaps(&mut self, wants: &[Want]) -> Vec<Fetched> {
        self.looked_for_gaps = Instant::now();
        self.assignment.passed_gaps(&wants.iter().map(|want| &want.shard).collect::<Vec<_>>())
    }

    /// Waits for progress, or for anything that has to be looked into.
    async fn fetch(&mut self, wants: &[Want]) -> Result<Vec<Fetched>> {
        let began = Instant::now();
        // A busy partition must not keep a quiet one's gap from being noticed.
        let mut is_time_for_gaps = self.looked_for_gaps.elapsed() >= PROBE_AFTER / 4;
        loop {
            if self.heed_signs() {
                return Ok(Vec::new());
            }
            for error in self.lookout.take_errors() {
                self.assignment.note(Failure { error, shard: None }, wants)?;
            }
            let mut fetched = self.assignment.drain(wants)?;
            if std::mem::take(&mut is_time_for_gaps) {
                fetched.extend(self.passed_gaps(wants));
            }
            if !fetched.is_empty() || !self.assignment.suspects.is_empty() || self.doubts_topics {
                self.may_have_passed_gaps = true;
                return Ok(fetched);
            }
            let sleep = if self.may_have_passed_gaps { SETTLING } else { PROBE_AFTER };
            let queue_nonempty = self.assignment.fetcher.queue_nonempty.notified();
            if tokio::time::timeout(sleep, queue_nonempty).await.is_ok() {
                self.may_have_passed_gaps = true;
            } else if std::mem::take(&mut self.may_have_passed_gaps) {
                is_time_for_gaps = true;
            } else if began.elapsed() >= PROBE_AFTER && wants.iter().any(|w| w.until.is_some()) {
                return self.unreachable_ends(wants).await;
            } else if self.awaits_partitions(wants) {
                return Ok(Vec::new());
            }
        }
    }

    async fn unreachable_ends(&mut self, wants: &[Want]) -> Result<Vec<Fetched>> {
        self.assignment.suspect_unconfirmed(wants);
        let (control, mut asked) = (self.kafka.control.clone(), wants.to_vec());
        for want in &mut asked {
            want.until.take_if(|_| self.assignment.suspects.contains(&want.shard));
        }
        self.kafka.config.blocking(move || probe::unreachable_ends(&control, &asked)).await
    }
}

#[async_trait]
impl Reader for KafkaReader {
    async fn read(&mut self, wants: &[Want]) -> Result<Vec<Fetched>> {
        let is_new = |want: &Want| !self.topics.knows(want.shard.stream());
        if self.doubts_topics || wants.iter().any(is_new) || self.awaits_partitions(wants) {
            self.look_up(wants).await?;
        }
        if let Some(losses) = self.find_losses(wants).await? {
            return Ok(losses);
        }
        self.renew_if_stuck(wants).await?;
        let (kafka, topics) = (&self.kafka, &self.topics);
        let seam_before = |want: &Want| kafka.seam_before(&want.shard, want.from);
        self.assignment.follow(wants, |shard| topics.has(shard), seam_before).await?;

        // What is dropped from here on is fetched again, as its partition is then ahead of its want.
        let fetched = self.fetch(wants).await?;
        if fetched.is_empty() || self.heed_signs() {
            return Ok(Vec::new());
        }
        if self.doubts_topics
            && (!self.look_up(wants).await? || wants.iter().any(|want| self.is_misplaced(want)))
        {
            return Ok(Vec::new());
        }
        // A cursor that has waited for its topic to be made gets the ID with the first messages.
        let ties = fetched.iter().filter_map(|progress| {
            let &Fetched::Messages(place, _) = progress else { return None };
            let Want { shard, from, .. } =
                Some(&wants[place]).filter(|want| !want.from.has_identity())?;
            let tied = self.topics.tie(shard, *from);
            tied.has_identity().then_some(Fetched::Skipped(place, tied))
        });
        let mut all: Vec<_> = ties.collect();
        all.extend(fetched);
        Ok(all)
    }
}
