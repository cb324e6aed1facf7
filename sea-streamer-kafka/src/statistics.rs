//! What librdkafka reports of one client at intervals.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rdkafka::ClientConfig;
use serde::Deserialize;

pub(crate) const INTERVAL: &str = "statistics.interval.ms";

/// A client's counters since it was made. They start again if the client has to be replaced.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Statistics {
    /// Messages sent to brokers, with retries.
    pub messages_sent: u64,
    /// Messages fetched from brokers, with those that were read ahead.
    pub messages_received: u64,
    /// Bytes written to the network.
    pub bytes_sent: u64,
    /// Bytes read from the network.
    pub bytes_received: u64,
    /// The cluster's brokers, in the order of their IDs.
    pub brokers: Vec<BrokerStatistics>,
    /// The whole report, in the form that librdkafka's `STATISTICS.md` describes.
    pub json: String,
}

/// One broker, as a client sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BrokerStatistics {
    /// Its ID.
    pub id: u32,
    /// Whether the client has a connection to it. It makes one only when it needs one.
    pub is_connected: bool,
    /// The mean time for a request in the last interval, if there was one.
    pub round_trip: Option<Duration>,
    /// The longest that a quota held a request back in the last interval.
    pub throttled: Duration,
    /// Requests that have timed out.
    pub timeouts: u64,
}

#[derive(Deserialize)]
struct Report {
    txmsgs: u64,
    rxmsgs: u64,
    tx_bytes: u64,
    rx_bytes: u64,
    brokers: BTreeMap<String, Broker>,
}

#[derive(Deserialize)]
struct Broker {
    nodeid: i64,
    source: String,
    state: String,
    req_timeouts: u64,
    /// In microseconds.
    rtt: Window,
    /// In milliseconds.
    throttle: Window,
}

#[derive(Deserialize)]
struct Window {
    avg: u64,
    max: u64,
    cnt: u64,
}

/// A client's last report, which is parsed only if somebody asks.
#[derive(Clone, Debug, Default)]
pub(crate) struct Latest(Arc<Mutex<Option<String>>>);

impl Latest {
    /// Has a client report each second, unless the user has chosen otherwise.
    pub(crate) fn ask_for(settings: &mut ClientConfig) {
        if settings.get(INTERVAL).is_none() {
            settings.set(INTERVAL, "1000");
        }
    }

    pub(crate) fn set(&self, json: String) {
        *self.0.lock() = Some(json);
    }

    pub(crate) fn get(&self) -> Option<Statistics> {
        let json = self.0.lock().clone()?;
        let unreadable =
            |cause: &_| tracing::warn!("librdkafka's statistics cannot be read: {cause}");
        let report: Report = serde_json::from_str(&json).inspect_err(unreadable).ok()?;
        let real = report.brokers.into_values().filter(|broker| broker.source != "logical");
        let mut brokers: Vec<_> = real.filter_map(Broker::into_statistics).collect();
        brokers.sort_by_key(|broker| broker.id);
        Some(Statistics {
            messages_sent: report.txmsgs,
            messages_received: report.rxmsgs,
            bytes_sent: report.tx_bytes,
            bytes_received: report.rx_bytes,
            brokers,
            json,
        })
    }
}

impl Broker {
    /// `None` for an address from the URL, which has no ID.
    fn into_statistics(self) -> Option<BrokerStatistics> {
        Some(BrokerStatistics {
            id: self.nodeid.try_into().ok()?,
            is_connected: self.state == "UP",
            round_trip: (self.rtt.cnt > 0).then(|| Duration::from_micros(self.rtt.avg)),
            throttled: Duration::from_millis(self.throttle.max),
            timeouts: self.req_timeouts,
        })
    }
}
