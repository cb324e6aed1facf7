//! Counts words, and writes each word's count whenever it changes.
//!
//! `echo 'to be or not to be' | cargo run --example word_count -- --input stdio:///lines --output stdio:///counts`
//!
//! Between servers, add `?group=words` to the input, and the counts last from run to run.

use clap::Parser;
use sea_streamer::{
    codec::Text,
    topology::{Application, Source, Topology},
};

#[derive(Parser)]
struct Args {
    /// The stream of text
    #[arg(long)]
    input: String,
    /// The stream to write
    #[arg(long)]
    output: String,
}

#[tokio::main]
async fn main() -> sea_streamer::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let args = Args::parse();

    let topology = Topology::new();
    topology
        .stream(Source::new(args.input, Text))
        .flat_map(|line| words(&line))
        .key_by(String::clone)
        .count("counts")
        .to_stream()
        .map_with(|meta, count| format!("{} {count}", meta.key_text()))
        .to(args.output, Text);
    Application::new(&topology).run().await.map(drop)
}

fn words(line: &str) -> Vec<String> {
    line.split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
        .collect()
}
