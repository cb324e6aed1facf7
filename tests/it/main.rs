//! End-to-end tests, in one binary so that they link once.

mod command;
mod conformance;
mod crashes;
mod examples;
mod kafka;
mod lines;
mod memory;
mod redis;
mod support;
