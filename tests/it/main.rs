//! End-to-end tests, in one binary so that they link once.

mod codecs;
mod command;
mod compatibility;
mod conformance;
mod crashes;
mod damaged_state;
mod exactly_once;
mod examples;
mod faults;
mod kafka;
mod kafka_security;
mod leaks;
mod lines;
mod manual;
mod memory;
mod observability;
mod processor;
mod redis;
mod redis_nodes;
mod redis_security;
mod signals;
mod sqlite;
mod support;
mod terminal;
mod topology;
