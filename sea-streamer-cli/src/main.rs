//! The `sea-streamer` command.

mod args;
mod consume;
mod groups;
mod log;
mod produce;
mod relay;
mod shutdown;
mod streams;
mod terminal;

use sea_streamer::{ErrorKind, Result, stdio::Format};

use args::{Cli, Command};

#[tokio::main]
async fn main() {
    let cli = Cli::from_env();
    log::init(cli.verbose);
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
