//! Averages each sensor's temperature for each minute, and raises an alert when one falls silent.
//!
//! ```sh
//! cargo run --example sensors --features mqtt -- \
//!   --readings 'mqtt://localhost/site/+/temp?key=2&group=sensors&mode=resumable&silence=5s' \
//!   --averages sqlite://sensors.db/averages --alerts sqlite://sensors.db/alerts
//! mosquitto_pub -q 1 -t site/kitchen/temp -m 21.5
//! ```
//!
//! `key=2` makes the topic's second level the key, and `silence=5s` closes a minute even if no sensor speaks.

use std::time::Duration;

use clap::Parser;
use sea_streamer::{
    BoxError, OnFailure, Timestamp,
    codec::{Json, Text},
    topology::{Application, Keyed, Source, Step, Timer, Topology, Windows},
};
use serde::Serialize;

#[derive(Parser)]
struct Args {
    /// Temperatures, each keyed by its sensor
    #[arg(long)]
    readings: String,
    /// The stream for each minute's averages
    #[arg(long)]
    averages: String,
    /// The stream for alerts
    #[arg(long)]
    alerts: String,
    /// After how many seconds without a reading a sensor counts as silent
    #[arg(long, default_value_t = 120)]
    silent_after: u32,
}

#[derive(Clone, Serialize)]
struct Average {
    minute: Option<String>,
    celsius: f64,
    readings: u32,
}

/// Goes by the clock, since event time stands still when all sensors are silent.
struct Watchdog {
    patience_ms: i64,
}

impl Step<f64> for Watchdog {
    /// When the alert is due.
    type State = Timestamp;
    type Output = String;

    fn on_record(
        &self,
        _: Option<f64>,
        keyed: &mut Keyed<Timestamp, String>,
    ) -> Result<(), BoxError> {
        let due = Timestamp::from_millis(Timestamp::now().as_millis() + self.patience_ms);
        if let Some(earlier) = keyed.state.replace(due) {
            keyed.cancel_timer(Timer::Clock(earlier));
        }
        keyed.set_timer(Timer::Clock(due));
        Ok(())
    }

    fn on_timer(&self, _: Timer, keyed: &mut Keyed<Timestamp, String>) -> Result<(), BoxError> {
        keyed.state = None;
        keyed.emit(format!("{} has fallen silent", keyed.meta().key_text()));
        Ok(())
    }
}

#[tokio::main]
async fn main() -> sea_streamer::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let args = Args::parse();

    let topology = Topology::new();
    let readings = topology.stream::<f64>(Source::new(args.readings, Json));
    readings
        .windowed(Windows::tumbling(Duration::from_secs(60)).emit_on_close())
        .aggregate("minutes", (0.0, 0_u32), |(sum, count), celsius| (sum + celsius, count + 1))
        .map_with(|meta, (sum, readings)| Average {
            minute: meta.window().map(|window| window.start().to_string()),
            celsius: sum / f64::from(readings),
            readings,
        })
        .to(args.averages, Json);
    let watchdog = Watchdog { patience_ms: i64::from(args.silent_after) * 1000 };
    readings.process("watchdog", watchdog).to(args.alerts, Text);

    // One sensor that sends nonsense must not stop the others' readings. Each such message is logged.
    Application::new(&topology).on_failure(OnFailure::Skip).run().await.map(drop)
}
