//! What the runs on real servers and the simulation share: a history, its checker, and an application.
#![allow(
    missing_docs,
    missing_debug_implementations,
    reason = "only this repository's tests use it"
)]

pub mod check;
pub mod history;
pub mod ledger;
