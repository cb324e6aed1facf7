//! What the SQLite and PostgreSQL backends have in common. It is promised to nobody else.
#![doc(hidden)]
#![allow(missing_docs, missing_debug_implementations, reason = "it has no public interface")]

pub mod extent;
pub mod headers;
pub mod table;
