//! MQTT on real Mosquitto. Each test has a broker of its own.

mod applications;
mod outages;
mod security;
mod wire;

use std::process::Command;

use sea_streamer::{Consumer, Message};
use sea_streamer_testkit::servers::Mosquitto;

use crate::support::*;

/// A broker that keeps all that it can, also through an orderly restart.
const FAITHFUL: &str = "max_queued_messages 0\npersistence true";

/// `mosquitto_pub` or `mosquitto_sub`, at QoS 1 in MQTT 5.
fn tool(name: &str, broker: &Mosquitto, arguments: &[&str]) -> Command {
    let mut command = Command::new(format!("mosquitto_{name}"));
    command.args(["-h", "127.0.0.1", "-p", &broker.port().to_string(), "-V", "5", "-q", "1"]);
    command.args(arguments);
    command
}

fn publish(broker: &Mosquitto, topic: &str, payload: &str) {
    tool("pub", broker, &["-t", topic, "-m", payload]).output_for("").text();
}

async fn open(url: &str) -> Consumer {
    sea_streamer::consumer(url).await.unwrap()
}

async fn next(consumer: &mut Consumer) -> Message {
    soon(consumer.next()).await.unwrap().unwrap()
}

async fn take(consumer: &mut Consumer, count: usize) -> Vec<Message> {
    let mut messages = Vec::new();
    while messages.len() < count {
        messages.push(next(consumer).await);
    }
    messages
}

/// Makes the group's session, which then keeps what is sent.
fn subscribe(url: &str) {
    sea(&["consume", url, "--count", "0"]).output_for("").text();
}
