//! What `--help` shows after the options.

pub(crate) const MAIN: &str = "\
Examples:
  echo hello | sea-streamer produce redis://localhost/orders
  sea-streamer consume kafka://localhost:9092/orders --from -15m --format log
  sea-streamer relay kafka://localhost:9092/orders sqlite://copy.db/orders --group copy
  sea-streamer group describe kafka://localhost:9092 copy --watch

Exit codes:
  0    Done, or stopped cleanly
  1    Failed, or a message was lost
  2    Wrong usage, URL or option
  130  A second signal cut the flush short";

pub(crate) const PRODUCE: &str = "\
Examples:
  echo hello | sea-streamer produce redis://localhost/orders
  echo table-7:tea | sea-streamer produce redis://localhost/orders --key-separator :
  sea-streamer produce kafka://localhost:9092/orders --key-field id < orders.ndjson
  sea-streamer produce sqlite://shop.db/orders --format json < backup.ndjson
  sea-streamer produce redis://localhost/orders --format csv --key-field id < orders.csv
  sea-streamer produce kafka://localhost:9092/orders --registry http://localhost:8081 --schema order.avsc";

pub(crate) const CONSUME: &str = "\
Examples:
  sea-streamer consume redis://localhost/orders                 # new messages, as they come
  sea-streamer consume redis://localhost/orders --until end     # all that it holds
  sea-streamer consume redis://localhost/orders --last 10 -e    # the last ten of each shard
  sea-streamer consume kafka://localhost:9092/orders --from -15m --format log
  sea-streamer consume sqlite://shop.db/orders --until end --format json > backup.ndjson
  sea-streamer consume kafka://localhost:9092/orders --registry http://localhost:8081";

pub(crate) const RELAY: &str = "\
Examples:
  sea-streamer relay redis://localhost/orders sqlite://copy.db/orders --until end
  sea-streamer relay 'mqtt://localhost/site/#?key=topic&mode=resumable' sqlite://site.db/all --group bridge
  sea-streamer relay sqlite://shop.db/orders,refunds sqlite://copy.db/orders,refunds --until end
  sea-streamer relay kafka://localhost:9092/orders redis://localhost/orders --group copy --exactly-once
  sea-streamer relay redis://old?match=sales.* redis://new --mirror --group copy --exactly-once";

pub(crate) const RESET: &str = "\
Examples:
  sea-streamer reset kafka://localhost:9092/orders redis://localhost/orders --group copy --to -1h";

pub(crate) const SKIP: &str = "\
Examples:
  sea-streamer skip kafka://localhost:9092/orders redis://localhost/totals --group billing --shard 3 --sequence 1041";

pub(crate) const REDRIVE: &str = "\
Examples:
  sea-streamer redrive redis://localhost/rejected kafka://localhost:9092
  sea-streamer redrive sqlite://shop.db/rejected?from=-1h sqlite://shop.db";

pub(crate) const STATE: &str = "\
Examples:
  sea-streamer state list sqlite://shop.db --group billing
  sea-streamer state get sqlite://shop.db --group billing totals table-7
  sea-streamer state export sqlite://shop.db --group billing > billing.state
  sea-streamer state import kafka://localhost:9092 --group billing < billing.state";

pub(crate) const STREAM: &str = "\
Examples:
  sea-streamer stream create kafka://localhost:9092/orders --shards 8 --max-age 7d
  sea-streamer stream list redis://localhost
  sea-streamer stream describe redis://localhost/orders --json
  sea-streamer stream alter kafka://localhost:9092/orders --shards 16 --max-age none
  sea-streamer stream trim sqlite://shop.db/orders --before -30d";

pub(crate) const GROUP: &str = "\
Examples:
  sea-streamer group list kafka://localhost:9092
  sea-streamer group describe kafka://localhost:9092 billing --watch
  sea-streamer group reset redis://localhost/orders billing --to earliest";

pub(crate) const COMPLETIONS: &str = "\
Examples:
  sea-streamer completions bash > ~/.local/share/bash-completion/completions/sea-streamer
  sea-streamer completions fish > ~/.config/fish/completions/sea-streamer.fish";

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use crate::args::Cli;

    #[test]
    fn every_command_has_examples_and_they_parse() {
        let main = Cli::command();
        for command in main.get_subcommands().chain([&main]) {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let examples: Vec<_> =
                help.lines().filter_map(|line| line.split_once("sea-streamer ")).collect();
            assert!(!examples.is_empty(), "{} has no example", command.get_name());
            for (_, example) in examples {
                let words =
                    example.split_whitespace().take_while(|word| !["#", "<", ">"].contains(word));
                assert!(
                    Cli::try_parse_from(["sea-streamer"].into_iter().chain(words)).is_ok(),
                    "{example}"
                );
            }
        }
    }
}
