//! Cuts a byte stream into whole lines, however it was saved and however it arrives.

use std::io::{self, Read};

use bytes::Bytes;
use sea_streamer_types::{Error, ErrorKind, Result};

const READ_BYTES: usize = 64 << 10;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

#[derive(Clone, Debug)]
pub(crate) enum Piece {
    /// Whole lines, and the number of the first.
    Lines(u64, Bytes),
    /// The line with this number is over the limit. The rest of it is passed over.
    TooLong(u64),
}

pub(crate) struct Splitter {
    source: Box<dyn Read + Send>,
    scratch: Vec<u8>,
    partial: Vec<u8>,
    next_line: u64,
    is_skipping: bool,
    has_ended: bool,
}

impl Splitter {
    pub(crate) fn new(source: Box<dyn Read + Send>) -> Self {
        Self {
            source,
            scratch: vec![0; READ_BYTES],
            partial: Vec::new(),
            next_line: 1,
            is_skipping: false,
            has_ended: false,
        }
    }

    /// Blocks until there is a whole line, and returns all that there are.
    pub(crate) fn next(&mut self, max_line: usize) -> Result<Option<Piece>> {
        while !self.has_ended {
            let count = match self.source.read(&mut self.scratch) {
                Ok(count) => count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(crate::io_error("read the input", error)),
            };
            self.has_ended = count == 0;
            let mut fresh = &self.scratch[..count];
            if self.is_skipping {
                let Some(end) = memchr::memchr(b'\n', fresh) else { continue };
                fresh = &fresh[end + 1..];
                self.is_skipping = false;
            }

            let whole = memchr::memrchr(b'\n', fresh).map_or(0, |end| end + 1);
            if whole > 0 || self.has_ended && !self.partial.is_empty() {
                let mut lines = std::mem::replace(&mut self.partial, fresh[whole..].to_vec());
                lines.reserve_exact(whole);
                lines.extend_from_slice(&fresh[..whole]);
                return self.piece(lines.into()).map(Some);
            }
            self.partial.extend_from_slice(fresh);
            // The exact limit is applied to whole lines; this one bounds the memory.
            if self.partial.len() > max_line.saturating_add(BYTE_ORDER_MARK.len() + 1) {
                self.partial = Vec::new();
                self.is_skipping = true;
                self.next_line += 1;
                return Ok(Some(Piece::TooLong(self.next_line - 1)));
            }
        }
        Ok(None)
    }

    fn piece(&mut self, mut lines: Bytes) -> Result<Piece> {
        let first = self.next_line;
        if first == 1 {
            if is_utf16(&lines, &self.partial) {
                let message =
                    "the input is UTF-16; convert it first, as with `iconv -f UTF-16 -t UTF-8`";
                return Err(Error::new(ErrorKind::InvalidData, message));
            }
            if !lines.contains(&b'\n') && lines.trim_ascii_end().contains(&b'\r') {
                tracing::warn!(
                    "the input has carriage returns but no line feed, so it is read as one line; \
                     if they end its lines, convert it with `tr '\\r' '\\n'`"
                );
            }
            if lines.starts_with(BYTE_ORDER_MARK) {
                lines = lines.slice(BYTE_ORDER_MARK.len()..);
            }
        }
        self.next_line += memchr::memchr_iter(b'\n', &lines).count() as u64;
        Ok(Piece::Lines(first, lines))
    }
}

/// The mark alone proves nothing, because a line may hold any bytes. But in UTF-16 a line feed, like
/// all of ASCII, comes with a zero byte.
fn is_utf16(lines: &[u8], rest: &[u8]) -> bool {
    let first = lines.split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default();
    let after = lines.get(first.len()).or(rest.first());
    if first.starts_with(b"\xff\xfe") || first.starts_with(b"\xfe\xff") {
        return first.contains(&0) || after == Some(&0);
    }
    let is_ascii_with_zero_at = |zero: usize| {
        let is_text = |byte: u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
        first.chunks_exact(2).take(16).all(|unit| unit[zero] == 0 && is_text(unit[1 - zero]))
    };
    first.len() >= 4 && (is_ascii_with_zero_at(0) || is_ascii_with_zero_at(1))
}

/// Each line of a [`Piece::Lines`], without its line ending.
pub(crate) fn each_line(mut lines: Bytes) -> impl Iterator<Item = Bytes> {
    std::iter::from_fn(move || {
        if lines.is_empty() {
            return None;
        }
        let mut line =
            lines.split_to(memchr::memchr(b'\n', &lines).map_or(lines.len(), |end| end + 1));
        for ending in [b'\n', b'\r'] {
            line.truncate(line.len() - usize::from(line.last() == Some(&ending)));
        }
        Some(line)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Gives at most so many bytes for each read.
    struct Trickle(io::Cursor<Vec<u8>>, usize);

    impl Read for Trickle {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0.read(&mut buffer[..self.1])
        }
    }

    fn split(input: Vec<u8>, step: usize, max_line: usize) -> Result<Vec<(u64, Option<Bytes>)>> {
        let mut splitter = Splitter::new(Box::new(Trickle(io::Cursor::new(input), step)));
        let mut found = Vec::new();
        while let Some(piece) = splitter.next(max_line)? {
            match piece {
                Piece::Lines(first, lines) => {
                    found.extend((first..).zip(each_line(lines).map(Some)))
                }
                Piece::TooLong(line) => found.push((line, None)),
            }
        }
        Ok(found)
    }

    #[test]
    fn utf16_is_refused_by_name() {
        for text in ["\u{feff}hi\r\nyou\r\n", "hi\nyou", "\u{feff}日本\n"] {
            for encode in [u16::to_le_bytes, u16::to_be_bytes] {
                let input = text.encode_utf16().flat_map(encode).collect();
                assert!(
                    split(input, 100, 100).unwrap_err().to_string().contains("UTF-16"),
                    "{text}"
                );
            }
        }
        let binary = split(b"\xff\xfe raw\n".to_vec(), 100, 100).unwrap();
        assert_eq!(binary, [(1, Some(Bytes::from_static(b"\xff\xfe raw")))]);
    }

    #[test]
    fn an_endless_line_is_refused_at_the_limit() {
        let mut splitter = Splitter::new(Box::new(b"ok\n".chain(io::repeat(b'x'))));
        assert!(matches!(splitter.next(1000), Ok(Some(Piece::Lines(1, _)))));
        assert!(matches!(splitter.next(1000), Ok(Some(Piece::TooLong(2)))));
    }

    #[test]
    fn reading_goes_on_after_a_long_line() {
        let found = split([&b"a\n"[..], &[b'x'; 50], b"\nb"].concat(), 4, 10).unwrap();
        assert_eq!(found, [(1, Some("a".into())), (2, None), (3, Some("b".into()))]);
    }

    proptest! {
        #[test]
        fn reads_like_clean_input_however_it_was_saved(
            lines in prop::collection::vec("[ a-cé]{1,6}", 1..8),
            (mark, crlf, last_ending) in any::<(bool, bool, bool)>(),
            step in 1usize..20,
        ) {
            let ending = if crlf { "\r\n" } else { "\n" };
            let input = [
                if mark { "\u{feff}" } else { "" },
                &lines.join(ending),
                if last_ending { ending } else { "" },
            ];
            let expected: Vec<_> = (1..).zip(lines.iter().map(|l| Some(l.clone().into()))).collect();
            prop_assert_eq!(split(input.concat().into(), step, 12).unwrap(), expected);
        }
    }
}
