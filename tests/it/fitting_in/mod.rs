//! Beside what a team already runs: a Schema Registry, kcat, other readers of Redis, and files.

mod files;
mod mirror;
mod patterns;
mod plain;
mod registry;
mod registry_faults;

use std::{
    process::Command,
    sync::{Mutex, MutexGuard, PoisonError},
};

use crate::support::*;

fn from_scripts(variable: &str) -> String {
    std::env::var(variable)
        .unwrap_or_else(|_| panic!("{variable} is not set; scripts/test sets it"))
}

fn registry_url() -> String {
    from_scripts("SCHEMA_REGISTRY_URL")
}

/// For tests that register much. The registry may refuse one of two that register at once, and Python's client gives up then.
fn turn_to_register() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn python(program: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(format!("{}/python", from_scripts("PYTHON_CLIENTS")));
    command.arg(repository().join("tests/python").join(program)).args(arguments);
    command
}

fn schema_path(file: &str) -> String {
    repository().join("tests/schemas").join(file).display().to_string()
}

fn kcat(arguments: &[&str]) -> Command {
    let mut command = Command::new("kcat");
    command.args(["-q", "-b", &kafka_brokers()]).args(arguments);
    command
}

/// A request to the real registry.
fn ask_registry(path: &str, body: &str) -> (u16, String) {
    let client = sea_streamer_net::http::Client::new(None, sea_streamer_testkit::PATIENCE).unwrap();
    let body = (!body.is_empty()).then_some(("application/json", body));
    let (status, reply) = client.request(&(registry_url() + path), None, body).unwrap();
    (status, String::from_utf8(reply).unwrap())
}
