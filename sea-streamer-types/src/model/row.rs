use bytes::Bytes;

/// One row of a task's table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Row {
    /// The key.
    pub key: Bytes,
    /// The value; `None` if the row was deleted.
    pub value: Option<Bytes>,
    /// Above that of every earlier change to the table.
    pub version: u64,
}

impl Row {
    /// For backends.
    pub fn new(key: Bytes, value: Option<Bytes>, version: u64) -> Self {
        Self { key, value, version }
    }
}
