//! A deterministic simulation: servers in memory, and programs that each run on a paused clock of their
//! own, all on one thread. It tests the layers above the backends, and stands in for none of them.
//!
//! [`Server`] keeps the data and can lose it. [`Faults`](crate::Faults) between a program and a server
//! fail and delay its calls. [`Host`] runs a program one tick at a time, so that it can be frozen or killed
//! between any two.

mod backend;
mod connection;
mod data;
mod groups;
mod host;
mod queue;
mod server;
mod task;

pub use host::{Clock, Host};
pub use server::{Backup, Server};
