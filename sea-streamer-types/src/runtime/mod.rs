//! All that is written once above a backend: producers, consumers, tasks and administration.

pub(crate) mod admin;
pub(crate) mod common;
pub(crate) mod consumer;
pub(crate) mod distance;
pub(crate) mod health;
pub(crate) mod producer;
pub(crate) mod retry;
pub(crate) mod shards;
pub(crate) mod simulation;
pub(crate) mod streamer;
pub(crate) mod task;
pub mod telemetry;
pub(crate) mod threads;
