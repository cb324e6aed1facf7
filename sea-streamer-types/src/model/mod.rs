//! The values: messages, names, positions, URLs and errors.

pub(crate) mod advertised;
pub(crate) mod annex;
pub(crate) mod capability;
pub(crate) mod error;
pub(crate) mod key;
pub(crate) mod limits;
pub(crate) mod loss;
pub(crate) mod message;
pub(crate) mod mode;
pub(crate) mod pattern;
pub(crate) mod position;
pub(crate) mod record;
pub(crate) mod row;
pub(crate) mod secret;
pub(crate) mod sequence;
pub(crate) mod stream;
pub(crate) mod ticket;
pub(crate) mod timestamp;
pub(crate) mod url;
