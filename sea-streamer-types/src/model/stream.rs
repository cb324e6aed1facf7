use std::{borrow::Borrow, cmp::Ordering, collections::BTreeMap, fmt, ops::Deref, sync::Arc};

use parking_lot::Mutex;

pub(super) const MAX_NAME_BYTES: usize = 1024;
/// These are never freed.
const KEPT_NAMES: usize = 1024;

/// The name of a stream: a Kafka topic, a Redis key. Cheap to clone.
#[derive(Clone)]
pub struct StreamName(Name);

#[derive(Clone)]
enum Name {
    /// Every message holds its stream's name, and threads would contend for a count of them.
    Kept(&'static String),
    Counted(Arc<String>),
}

impl StreamName {
    /// The name as text.
    #[inline]
    pub fn as_str(&self) -> &str {
        match &self.0 {
            Name::Kept(name) => name,
            Name::Counted(name) => name,
        }
    }

    /// The same name, in a form that is free to clone for the first few that a process uses.
    pub(crate) fn kept(&self) -> Self {
        static KEPT: Mutex<BTreeMap<&str, &String>> = Mutex::new(BTreeMap::new());
        let mut kept = KEPT.lock();
        if !kept.contains_key(self.as_str())
            && kept.len() < KEPT_NAMES
            && self.len() <= MAX_NAME_BYTES
        {
            let name: &String = Box::leak(Box::new(self.to_string()));
            kept.insert(name, name);
        }
        kept.get(self.as_str()).map_or_else(|| self.clone(), |name| Self(Name::Kept(name)))
    }
}

/// Nearly every comparison is with a clone.
impl PartialEq for StreamName {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.as_str(), other.as_str()) || self.as_str() == other.as_str()
    }
}

impl Eq for StreamName {}

impl PartialOrd for StreamName {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for StreamName {
    fn cmp(&self, other: &Self) -> Ordering {
        self.as_str().cmp(other)
    }
}

impl std::hash::Hash for StreamName {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.as_str().hash(state);
    }
}

/// The first part of a name that is in braces, with them. A server that is divided into parts keeps streams
/// with the same tag in one, where a transaction can write them all.
pub fn placement_tag(stream: &str) -> Option<&str> {
    let from_brace = &stream[stream.find('{')?..];
    Some(&from_brace[..=from_brace.find('}')?])
}

impl Deref for StreamName {
    type Target = str;

    #[inline]
    fn deref(&self) -> &str {
        self.as_str()
    }
}

impl Borrow<str> for StreamName {
    fn borrow(&self) -> &str {
        self.as_str()
    }
}

impl From<&str> for StreamName {
    fn from(name: &str) -> Self {
        name.to_owned().into()
    }
}

impl From<String> for StreamName {
    fn from(name: String) -> Self {
        Self(Name::Counted(Arc::new(name)))
    }
}

impl From<&String> for StreamName {
    fn from(name: &String) -> Self {
        name.as_str().into()
    }
}

impl From<&StreamName> for StreamName {
    #[inline]
    fn from(name: &StreamName) -> Self {
        name.clone()
    }
}

impl PartialEq<str> for StreamName {
    fn eq(&self, other: &str) -> bool {
        self.as_str() == other
    }
}

impl fmt::Display for StreamName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

impl fmt::Debug for StreamName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

/// One shard of one stream: a Kafka partition, a Redis key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ShardId {
    stream: StreamName,
    pub(crate) index: u32,
}

impl ShardId {
    /// Shard number `index` of `stream`, counted from zero.
    pub fn new(stream: impl Into<StreamName>, index: u32) -> Self {
        let stream = stream.into();
        Self { stream, index }
    }

    /// Every shard of a stream that has `count` of them.
    pub fn all(stream: &StreamName, count: u32) -> impl Iterator<Item = Self> + '_ {
        (0..count).map(move |index| Self::new(stream, index))
    }

    /// The stream.
    pub fn stream(&self) -> &StreamName {
        &self.stream
    }

    /// The shard's number.
    pub fn index(&self) -> u32 {
        self.index
    }
}

impl fmt::Display for ShardId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "shard {} of {:?}", self.index, self.stream)
    }
}

/// The shard that `key` goes to among `shards`, on every backend and in Kafka's Java client.
pub fn shard_for_key(key: &[u8], shards: u32) -> u32 {
    (murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7fff_ffff) % shards.max(1)
}
