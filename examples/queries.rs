//! Counts the views of each page, and serves the counts over HTTP from any number of instances.
//!
//! Start two, each with a port of its own, and ask either:
//!
//! ```sh
//! cargo run --example queries -- --input 'redis://localhost/views?group=views&shards=4' \
//!     --output redis://localhost/counts --listen 127.0.0.1:8081
//! echo home | sea-streamer produce redis://localhost/views
//! curl --location http://127.0.0.1:8081/views/home
//! ```

use std::net::SocketAddr;

use axum::{
    Router,
    extract::{Path, State},
    http::{StatusCode, Uri},
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use clap::Parser;
use sea_streamer::{
    BoxError,
    codec::{Json, Text},
    topology::{Application, Location, Source, StateReader, Topology},
};

#[derive(Parser)]
struct Args {
    /// The stream of pages' names
    #[arg(long)]
    input: String,
    /// The stream to write
    #[arg(long)]
    output: String,
    /// Where to serve HTTP, which the other instances' clients must be able to reach
    #[arg(long, default_value = "127.0.0.1:8081")]
    listen: SocketAddr,
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let args = Args::parse();

    let topology = Topology::new();
    let pages = topology.stream(Source::new(args.input, Text)).key_by(String::clone);
    pages.count("views").latest_to(args.output, Json);

    let listener = tokio::net::TcpListener::bind(args.listen).await?;
    let address = format!("http://{}", listener.local_addr()?);
    println!("listening on {address}");
    let application = Application::new(&topology).advertise(address);
    let routes = Router::new().route("/views/{page}", get(views));
    tokio::spawn(
        axum::serve(listener, routes.with_state(application.state_reader())).into_future(),
    );
    application.run().await?;
    Ok(())
}

async fn views(State(reader): State<StateReader>, Path(page): Path<String>, uri: Uri) -> Response {
    match reader.get::<u64>("views", page).await {
        Ok(count) => format!("{}\n", count.unwrap_or(0)).into_response(),
        Err(error) => match error.cause_as() {
            Some(Location::Elsewhere(Some(address))) => {
                Redirect::temporary(&format!("{address}{}", uri.path())).into_response()
            }
            // It is being restored, or is on its way to an instance.
            _ => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")).into_response(),
        },
    }
}
