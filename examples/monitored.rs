//! A processor as it is deployed: Prometheus metrics at `/metrics`, and a readiness probe at `/ready`.
//!
//! `cargo run --example monitored -- --input stdio:///in --output stdio:///out --listen 127.0.0.1:9464`

use std::{net::SocketAddr, time::Duration};

use axum::{Router, http::StatusCode, routing::get};
use clap::Parser;
use metrics_exporter_prometheus::PrometheusBuilder;
use sea_streamer::{BoxError, Health, OnFailure, Processor};

#[derive(Parser)]
struct Args {
    /// The streams to read
    #[arg(long)]
    input: String,
    /// The stream to write
    #[arg(long)]
    output: String,
    /// Where to serve HTTP
    #[arg(long, default_value = "127.0.0.1:9464")]
    listen: SocketAddr,
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let args = Args::parse();

    // The recorder must be there before anything is opened.
    let metrics = PrometheusBuilder::new().install_recorder()?;
    let recorded = metrics.clone();
    tokio::spawn(async move {
        // Otherwise timings pile up between scrapes.
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            recorded.run_upkeep();
        }
    });

    let health = Health::new();
    let probed = health.clone();
    let ready = async move || {
        let code = if probed.is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        (code, probed.status().to_string())
    };
    let routes = Router::new()
        .route("/metrics", get(async move || metrics.render()))
        .route("/ready", get(ready));
    let listener = tokio::net::TcpListener::bind(args.listen).await?;
    eprintln!("listening on {}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, routes).into_future());

    let processor = Processor::new().input(args.input).output(args.output);
    (processor.health(&health).on_failure(OnFailure::Skip))
        .run(async |message, out| {
            out.send(message.text()?.to_uppercase());
            Ok(())
        })
        .await?;
    Ok(())
}
