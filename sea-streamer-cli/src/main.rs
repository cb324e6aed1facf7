//! The `sea-streamer` command.

mod args;
mod consume;
mod groups;
mod produce;
mod relay;
mod shutdown;
mod streams;
mod terminal;

use std::io::IsTerminal;

use sea_streamer::{ErrorKind, Result, stdio::Format};

use args::{Cli, Command};

#[tokio::main]
async fn main() {
    let cli = Cli::from_env();
    let level = if cli.verbose { tracing::Level::DEBUG } else { tracing::Level::INFO };
    let log = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(level)
        .with_target(false);
    // A person at a terminal knows what time it is.
    match std::io::stderr().is_terminal() {
        true => log.without_time().init(),
        false => log.init(),
    }

    let code = match run(cli).await {
        Ok(()) => 0,
        // The reader has had all that it wanted, as with `| head`.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => 0,
        Err(error) => {
            terminal::report(&error);
            if error.kind() == ErrorKind::Config { 2 } else { 1 }
        }
    };
    // Returning would wait for a write to a stalled stdout.
    std::process::exit(code);
}

async fn run(cli: Cli) -> Result<()> {
    let format = cli.format.unwrap_or(Format::Raw);
    match cli.command {
        Command::Produce(args) => produce::run(args, format).await,
        Command::Consume(args) => consume::run(args, format).await,
        Command::Relay(args) => {
            if cli.format.is_some() {
                tracing::warn!("--format has no effect on relay; put format= in a stdio:// URL");
            }
            relay::run(args).await
        }
        Command::Reset(args) => relay::reset(args).await,
        Command::Stream { json, command } => {
            streams::run(command, json || format == Format::Json).await
        }
        Command::Group { json, command } => {
            groups::run(command, json || format == Format::Json).await
        }
    }
}
