//! The command line. URLs stay text here, so that no parse error can print a password.

use std::{path::PathBuf, str::FromStr, time::Duration};

use bytesize::ByteSize;
use clap::{ArgGroup, Args, Parser, Subcommand, builder::NonEmptyStringValueParser};
use sea_streamer::{ConsumerOptions, Position, Sequence, StreamUrl, Until, stdio::Format};

use crate::help;

/// Send, read, copy and administer streams, on any backend, by URL.
#[derive(Parser)]
#[command(name = "sea-streamer", version, after_help = help::MAIN)]
pub(crate) struct Cli {
    /// The format of this command's stdin and stdout: raw, log, json or kcat, or for produce csv [default: raw]
    #[arg(short, long, global = true)]
    pub(crate) format: Option<Text>,
    /// Log more to stderr
    #[arg(short, long, global = true)]
    pub(crate) verbose: bool,
    #[command(subcommand)]
    pub(crate) command: Command,
}

/// What `--format` says.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Text {
    Lines(Format),
    Csv,
}

impl FromStr for Text {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.eq_ignore_ascii_case("csv") {
            true => Ok(Self::Csv),
            false => text
                .parse()
                .map(Self::Lines)
                .map_err(|_| "it is not one of raw, log, json, kcat, csv"),
        }
    }
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Send each line of stdin as a message
    #[command(after_help = help::PRODUCE)]
    Produce(Produce),
    /// Print messages to stdout
    #[command(after_help = help::CONSUME)]
    Consume(Consume),
    /// Copy messages, with their keys, headers and timestamps
    #[command(after_help = help::RELAY)]
    Relay(Relay),
    /// Make a relay or processor start again: forget its checkpoints and move its group
    #[command(after_help = help::RESET)]
    Reset(Reset),
    /// Step a stopped relay, processor or topology over the message that it fails on
    #[command(after_help = help::SKIP)]
    Skip(Skip),
    /// Send dead letters back to the streams that they came from
    #[command(after_help = help::REDRIVE)]
    Redrive(Redrive),
    /// List, read, export and import a topology's state
    #[command(after_help = help::STATE)]
    State {
        /// Print JSON in place of tables
        #[arg(long, global = true)]
        json: bool,
        #[command(subcommand)]
        command: StateCommand,
    },
    /// Create, list, describe, alter, trim and delete streams
    #[command(after_help = help::STREAM)]
    Stream {
        /// Print JSON in place of tables
        #[arg(long, global = true)]
        json: bool,
        #[command(subcommand)]
        command: StreamCommand,
    },
    /// List, describe, reset and delete groups
    #[command(after_help = help::GROUP)]
    Group {
        /// Print JSON in place of tables
        #[arg(long, global = true)]
        json: bool,
        #[command(subcommand)]
        command: GroupCommand,
    },
    /// Print a script that completes this command's words in a shell
    #[command(after_help = help::COMPLETIONS)]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub(crate) struct Produce {
    /// The stream, as in redis://localhost/orders
    pub(crate) url: String,
    /// Take each message's key from this field of its JSON payload, as in id, after.id or /after/id
    #[arg(long, value_name = "NAME")]
    pub(crate) key_field: Option<String>,
    /// Send a message without a key where that field is null
    #[arg(long, requires = "key_field")]
    pub(crate) allow_null_key: bool,
    /// Take each message's key from before the first occurrence of this text in its line
    #[arg(short = 'K', long, value_name = "TEXT", conflicts_with = "key_field", value_parser = NonEmptyStringValueParser::new())]
    pub(crate) key_separator: Option<String>,
    /// Add a header to each message; may be repeated
    #[arg(short = 'H', long = "header", value_name = "NAME=VALUE", value_parser = header)]
    pub(crate) headers: Vec<(String, String)>,
    /// Send every message to this shard, whatever its key
    #[arg(short = 'p', long, value_name = "N")]
    pub(crate) shard: Option<u32>,
    /// What divides the fields of --format csv: a character, or tab [default: ,]
    #[arg(long, value_name = "CHARACTER", value_parser = crate::csv_rows::delimiter)]
    pub(crate) delimiter: Option<u8>,
    /// What to do with empty lines
    #[arg(long, default_value = "skip", value_parser = ["skip", "keep"])]
    pub(crate) blank: String,
    /// The longest line to accept [default: 16MiB]
    #[arg(long, value_name = "SIZE")]
    pub(crate) max_line: Option<String>,
    #[command(flatten)]
    pub(crate) registry: UseOfRegistry,
    #[command(flatten)]
    pub(crate) files: SchemaFiles,
}

#[derive(Args)]
#[command(next_help_heading = "Schema Registry")]
pub(crate) struct UseOfRegistry {
    /// Payloads are Avro, Protobuf or JSON Schema by this registry, and plain JSON here
    #[arg(short, long, value_name = "URL")]
    pub(crate) registry: Option<String>,
    /// So are keys
    #[arg(long, requires = "registry")]
    pub(crate) registry_keys: bool,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Schema Registry")]
pub(crate) struct SchemaFiles {
    /// Register this .avsc, .proto or JSON Schema file, and write with it [default: the subject's latest]
    #[arg(long, value_name = "FILE", requires = "registry")]
    pub(crate) schema: Option<PathBuf>,
    /// The same for keys
    #[arg(long, value_name = "FILE", requires = "registry")]
    pub(crate) key_schema: Option<PathBuf>,
    /// Where the registry has a type, an import or a $ref of --schema; may be repeated
    #[arg(long = "reference", value_name = "NAME=SUBJECT:VERSION", requires = "schema", value_parser = reference)]
    pub(crate) references: Vec<(String, String, u32)>,
    /// The type of Protobuf message [default: the first], or the record that subjects are named after
    #[arg(long, value_name = "NAME", requires = "registry")]
    pub(crate) record: Option<String>,
}

fn reference(text: &str) -> Result<(String, String, u32), &'static str> {
    let parts = text.split_once('=').and_then(|(name, rest)| {
        let (subject, version) = rest.rsplit_once(':')?;
        Some((name.to_owned(), subject.to_owned(), version.parse().ok()?))
    });
    parts.ok_or("write it as NAME=SUBJECT:VERSION, as in shop.Item=items-value:1")
}

fn header(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

/// Each flag is also a URL option, and the URL wins.
#[derive(Args)]
pub(crate) struct Reading {
    /// Resume where this group stopped, and share the work with its other members
    #[arg(short, long, value_name = "NAME")]
    group: Option<String>,
    /// Start at earliest, latest, a sequence, an RFC 3339 time or a time ago (-15m); Redis goes
    /// by when it received a message, other backends by its timestamp
    /// [default: earliest with --group or --until, otherwise latest]
    #[arg(long, value_name = "POSITION", allow_hyphen_values = true)]
    from: Option<Position>,
    /// Finish at end, or before a sequence, an RFC 3339 time or a time ago (-15m)
    #[arg(long, value_name = "POSITION", allow_hyphen_values = true)]
    until: Option<Until>,
    /// The same as --until end
    #[arg(short, long, conflicts_with = "until")]
    end: bool,
}

impl Reading {
    pub(crate) fn options(self) -> ConsumerOptions {
        let options = self.group.into_iter().fold(ConsumerOptions::new(), ConsumerOptions::group);
        let options = self.from.into_iter().fold(options, ConsumerOptions::from);
        self.until
            .or(self.end.then_some(Until::End))
            .into_iter()
            .fold(options, ConsumerOptions::until)
    }
}

#[derive(Args)]
pub(crate) struct Consume {
    /// The streams, as in kafka://localhost:9092/orders,refunds
    pub(crate) url: String,
    /// Finish after this many messages
    #[arg(short = 'n', long, value_name = "N")]
    pub(crate) count: Option<usize>,
    /// Start with the last N messages of each shard; add -e to finish after them
    #[arg(long, value_name = "N", conflicts_with_all = ["from", "group"])]
    pub(crate) last: Option<usize>,
    #[command(flatten)]
    pub(crate) reading: Reading,
    #[command(flatten)]
    pub(crate) registry: UseOfRegistry,
}

#[derive(Args)]
pub(crate) struct Relay {
    /// The streams to read
    #[arg(value_name = "FROM")]
    pub(crate) source: String,
    /// One stream, which takes them all, or streams with the same names, or for --mirror a server
    #[arg(value_name = "TO")]
    pub(crate) target: String,
    /// Write each message once, even across crashes; needs a group
    #[arg(long)]
    pub(crate) exactly_once: bool,
    /// Keep the number of shards and each message's own, and from Redis to Redis its ID and fields
    #[arg(long)]
    pub(crate) mirror: bool,
    /// Give each message the time at which it is written
    #[arg(long)]
    pub(crate) restamp: bool,
    /// What to do with a message that TO refuses [default: stop]
    #[arg(long, value_name = "POLICY", value_parser = ["stop", "skip"])]
    pub(crate) on_failure: Option<String>,
    /// Send such a message to this stream, and go on
    #[arg(long, value_name = "URL", conflicts_with = "on_failure")]
    pub(crate) dead_letter: Option<String>,
    #[command(flatten)]
    pub(crate) reading: Reading,
}

#[derive(Args)]
pub(crate) struct Reset {
    /// The application's input
    #[arg(value_name = "FROM")]
    pub(crate) source: String,
    /// One of its outputs, whose server has the checkpoints
    #[arg(value_name = "TO")]
    pub(crate) target: String,
    /// Its group, unless FROM has group=
    #[arg(short, long, value_name = "NAME")]
    pub(crate) group: Option<String>,
    /// Where to start again: earliest, latest, a sequence, an RFC 3339 time or a time ago (-15m)
    #[arg(long, value_name = "POSITION", allow_hyphen_values = true, default_value = "earliest")]
    pub(crate) to: Position,
    #[command(flatten)]
    pub(crate) consent: Consent,
}

#[derive(Args)]
pub(crate) struct Skip {
    /// The stream that the message is in
    #[arg(value_name = "FROM")]
    pub(crate) source: String,
    /// One of the application's outputs, whose server has the checkpoints
    #[arg(value_name = "TO")]
    pub(crate) target: String,
    /// Its group, unless FROM has group=
    #[arg(short, long, value_name = "NAME")]
    pub(crate) group: Option<String>,
    /// The message's shard, as the error has named it
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(crate) shard: u32,
    /// The message's sequence
    #[arg(long)]
    pub(crate) sequence: Sequence,
    #[command(flatten)]
    pub(crate) consent: Consent,
}

#[derive(Args)]
pub(crate) struct Redrive {
    /// The dead-letter stream
    pub(crate) letters: String,
    /// The server that they came from; letters from others are left
    pub(crate) server: String,
}

#[derive(Subcommand)]
pub(crate) enum StateCommand {
    /// List the stores, with their sizes
    List(StateAt),
    /// Print a key's value, or its windows, as JSON
    Get {
        #[command(flatten)]
        at: StateAt,
        /// The store
        store: String,
        /// The key, as text
        #[arg(allow_hyphen_values = true)]
        key: String,
    },
    /// Write a stopped application's state and positions to stdout
    Export(StateAt),
    /// Read an export from stdin, into a server that has no state of the group
    Import {
        #[command(flatten)]
        at: StateAt,
        /// Have the application read its inputs from their beginnings, because they are new streams
        #[arg(long)]
        new_input: bool,
    },
}

#[derive(Args)]
pub(crate) struct StateAt {
    /// The server with the state, or one of the application's outputs on it
    pub(crate) url: String,
    /// The application's group, unless the URL has group=
    #[arg(short, long, value_name = "NAME")]
    pub(crate) group: Option<String>,
}

/// A limit, or none.
#[derive(Clone)]
pub(crate) struct Limit<T>(pub(crate) Option<T>);

impl<T: FromStr> FromStr for Limit<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        (!text.eq_ignore_ascii_case("none")).then(|| text.parse()).transpose().map(Self)
    }
}

#[derive(Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub(crate) struct Alter {
    /// The streams
    pub(crate) url: String,
    /// The new number of shards; a topology's state follows to a multiple
    #[arg(long, value_name = "N", group = "change")]
    pub(crate) shards: Option<u32>,
    /// Remove messages older than this, as in 7d, or none
    #[arg(long, value_name = "DURATION", group = "change")]
    pub(crate) max_age: Option<Limit<humantime::Duration>>,
    /// Keep each shard to about this size, as in 1GiB, or none
    #[arg(long, value_name = "SIZE", group = "change")]
    pub(crate) max_bytes: Option<Limit<ByteSize>>,
    /// Keep each shard to this many messages, or none
    #[arg(long, value_name = "N", group = "change")]
    pub(crate) max_messages: Option<Limit<u64>>,
    #[command(flatten)]
    pub(crate) consent: Consent,
}

#[derive(Subcommand)]
pub(crate) enum StreamCommand {
    /// Create the streams that the URL names
    Create(Create),
    /// List the server's streams
    List {
        /// The server, as in redis://localhost
        url: String,
    },
    /// Show a stream's options and shards
    Describe {
        /// The stream
        url: String,
    },
    /// Give the streams that the URL names more shards, or other limits
    Alter(Alter),
    /// Remove old messages, read or not
    Trim {
        /// The stream
        url: String,
        /// Keep messages from here on: a sequence, an RFC 3339 time, a time ago (-7d), or latest
        #[arg(long, value_name = "POSITION", allow_hyphen_values = true)]
        before: Position,
        #[command(flatten)]
        consent: Consent,
    },
    /// Delete the streams that the URL names, and every group's positions in them
    Delete {
        /// The streams
        url: String,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Args)]
pub(crate) struct Create {
    /// The streams
    pub(crate) url: String,
    /// The number of shards
    #[arg(long, value_name = "N")]
    pub(crate) shards: Option<u32>,
    /// The number of copies of each shard
    #[arg(long, value_name = "N")]
    pub(crate) replication: Option<u32>,
    /// Remove messages older than this, as in 7d
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub(crate) max_age: Option<Duration>,
    /// Keep each shard to about this size, as in 1GiB
    #[arg(long, value_name = "SIZE")]
    pub(crate) max_bytes: Option<ByteSize>,
    /// Keep each shard to this many messages
    #[arg(long, value_name = "N")]
    pub(crate) max_messages: Option<u64>,
    /// Keep only the last message of each key
    #[arg(long)]
    pub(crate) compact: bool,
}

#[derive(Subcommand)]
pub(crate) enum GroupCommand {
    /// List the server's groups
    List {
        /// The server, as in redis://localhost
        url: String,
    },
    /// Show a group's members, positions and lag
    Describe {
        #[command(flatten)]
        group: GroupAt,
        /// Show it again every second, until interrupted
        #[arg(short, long)]
        watch: bool,
    },
    /// Move a group that has no live members
    Reset {
        #[command(flatten)]
        group: GroupAt,
        /// earliest, latest, a sequence, an RFC 3339 time or a time ago (-15m)
        #[arg(long, value_name = "POSITION", allow_hyphen_values = true)]
        to: Position,
    },
    /// Forget a group and its positions in all streams
    Delete {
        #[command(flatten)]
        group: GroupAt,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Args)]
pub(crate) struct GroupAt {
    /// The server, or some of its streams
    pub(crate) url: String,
    /// The group, unless the URL has group=
    #[arg(value_name = "GROUP")]
    pub(crate) name: Option<String>,
    /// The same as GROUP
    #[arg(short = 'g', long = "group", value_name = "NAME", conflicts_with = "name")]
    pub(crate) flag: Option<String>,
}

#[derive(Args)]
pub(crate) struct Consent {
    /// Do not ask first
    #[arg(short, long)]
    pub(crate) yes: bool,
}

impl Cli {
    pub(crate) fn from_env() -> Self {
        Self::try_parse().unwrap_or_else(|error| {
            let arguments =
                std::env::args_os().map(|argument| argument.to_string_lossy().into_owned());
            let mut message = error.render().to_string();
            let plain = message.clone();
            // The parser quotes a misplaced argument, or the value in `--flag=value`.
            for argument in arguments.filter(|argument| argument.contains("://")) {
                let flag = argument.split_once('=').filter(|_| argument.starts_with('-'));
                let url = flag.map_or(argument.as_str(), |(_, value)| value);
                let shown =
                    url.parse::<StreamUrl>().map_or("<URL>".to_owned(), |url| url.to_string());
                message =
                    message.replace(url, &shown).replace(&url.escape_debug().to_string(), &shown);
            }
            if message == plain {
                error.exit();
            }
            eprint!("{message}");
            std::process::exit(error.exit_code());
        })
    }
}
