//! End-to-end tests, in one binary so that they link once.

mod codecs;
mod command;
mod conformance;
mod crashes;
mod exactly_once;
mod examples;
mod kafka;
mod lines;
mod manual;
mod memory;
mod processor;
mod redis;
mod sqlite;
mod support;
