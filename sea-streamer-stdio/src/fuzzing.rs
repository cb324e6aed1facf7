//! What the fuzzer feeds. It panics on a finding.

use std::io::{Cursor, Read};

use sea_streamer_types::{ShardId, Timestamp};

use crate::{
    Format,
    format::{Decoder, Encoder, Line},
    lines::{Piece, Splitter, each_line},
};

/// Input in any format. What is read must not depend on the lines before, and must survive being written.
pub fn lines(bytes: &[u8]) {
    let (head, tail) = bytes.split_at(bytes.len() / 2);
    let mut splitter =
        Splitter::new(Box::new(Cursor::new(head.to_vec()).chain(Cursor::new(tail.to_vec()))));
    let mut decoders = [Format::Log, Format::Json].map(|format| (format, Decoder::new(format)));
    while let Ok(Some(piece)) = splitter.next(1000) {
        let Piece::Lines(_, lines) = piece else { continue };
        for line in each_line(lines) {
            for (format, decoder) in &mut decoders {
                let read = decoder.read(line.clone());
                assert_eq!(read, Decoder::new(*format).read(line.clone()));
                read.into_iter().for_each(write_and_read);
            }
        }
    }
}

fn write_and_read(Line { record, sequence }: Line) {
    let shard = ShardId::new(record.stream().map_or("s", |name| name), record.shard().unwrap_or(0));
    let (sequence, time) =
        (sequence.unwrap_or(0.into()), record.timestamp().unwrap_or(Timestamp::from_millis(0)));
    let record = record.with_stream(shard.stream()).with_shard(shard.index()).with_timestamp(time);
    for format in [Format::Log, Format::Json] {
        let mut written = Vec::new();
        Encoder::new(format).write(&shard, sequence, time, &record, &mut written);
        let read: Vec<_> =
            each_line(written.into()).map(|line| Decoder::new(format).read(line)).collect();
        assert_eq!(read, [Ok(Line { record: record.clone(), sequence: Some(sequence) })]);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_seeds_and_earlier_findings_pass() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../fuzz/seeds/lines");
        for seed in std::fs::read_dir(folder).unwrap() {
            super::lines(&std::fs::read(seed.unwrap().path()).unwrap());
        }
    }
}
