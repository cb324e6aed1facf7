//! What the fault runs on real servers and the simulation share: a history, and its checker.
#![allow(
    missing_docs,
    missing_debug_implementations,
    reason = "only this repository's tests use it"
)]

pub mod check;
pub mod history;
