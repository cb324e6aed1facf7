//! The `sea-streamer` command.

mod args;
mod consume;
mod csv_rows;
mod extent;
mod failures;
mod groups;
mod help;
mod keys;
mod last;
mod log;
mod mirror;
mod produce;
mod progress;
mod relay;
#[cfg_attr(not(feature = "schema-registry"), path = "schemas_absent.rs")]
mod schemas;
mod shutdown;
mod state;
mod streams;
mod terminal;

use args::{Cli, Command, Text};
use clap::CommandFactory;
use sea_streamer::{Error, ErrorKind, Result, stdio::Format};

#[tokio::main]
async fn main() {
    let cli = Cli::from_env();
    log::init(cli.verbose);
    let outcome = run(cli).await;
    progress::clear();
    let code = match outcome {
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

fn wrong(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, message)
}

async fn run(cli: Cli) -> Result<()> {
    let format = match (cli.format, &cli.command) {
        (Some(Text::Lines(format)), _) => format,
        (None, _) | (_, Command::Produce(_)) => Format::Raw,
        (Some(Text::Csv), _) => return Err(wrong("--format csv is for produce alone")),
    };
    match cli.command {
        Command::Produce(args) => produce::run(args, format, cli.format == Some(Text::Csv)).await,
        Command::Consume(args) => consume::run(args, format).await,
        Command::Relay(args) => {
            if cli.format.is_some() {
                tracing::warn!("--format has no effect on relay; put format= in a stdio:// URL");
            }
            relay::run(args).await
        }
        Command::Reset(args) => relay::reset(args).await,
        Command::Skip(args) => failures::skip(args).await,
        Command::Redrive(args) => failures::redrive(args).await,
        Command::State { json, command } => {
            state::run(command, json || format == Format::Json).await
        }
        Command::Completions { shell } => {
            // The generator panics if a write fails.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "sea-streamer", &mut script);
            // Its bash script spells a name with a hyphen in two ways, and so completes no subcommand's flags.
            let script =
                String::from_utf8_lossy(&script).replace("sea__subcmd__streamer", "sea__streamer");
            terminal::print(script.trim_end())
        }
        Command::Stream { json, command } => {
            streams::run(command, json || format == Format::Json).await
        }
        Command::Group { json, command } => {
            groups::run(command, json || format == Format::Json).await
        }
    }
}
