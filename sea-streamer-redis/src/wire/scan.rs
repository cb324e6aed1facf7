//! Finds the values in a server's bytes. Nothing recurses, so no nesting can exhaust the stack.

use sea_streamer_types::Sequence;

/// Of a status, an error or a length. Redis's own limit for such a line is the same.
const LONGEST_LINE: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Token<'a> {
    Nil,
    /// A string, or a number as it is spelt.
    Text(&'a [u8]),
    Error(&'a [u8]),
    /// So many values follow.
    List(usize),
    /// So many names and values follow, counted singly.
    Map(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stop {
    Incomplete,
    Malformed,
}

pub(crate) struct Scanner<'a> {
    pub(crate) rest: &'a [u8],
}

impl<'a> Scanner<'a> {
    /// Takes nothing unless it succeeds.
    #[inline]
    pub(crate) fn token(&mut self) -> Result<Token<'a>, Stop> {
        let (&kind, body) = self.rest.split_first().ok_or(Stop::Incomplete)?;
        let (token, rest) = match kind {
            b'$' | b'=' | b'!' => match length(body)? {
                (None, rest) => (Token::Nil, rest),
                (Some(length), rest) => {
                    let (text, rest) = rest.split_at_checked(length).ok_or(Stop::Incomplete)?;
                    let token = match kind {
                        b'$' => Token::Text(text),
                        b'=' => Token::Text(text.get(4..).unwrap_or_default()),
                        _ => Token::Error(text),
                    };
                    (token, line_end(rest)?)
                }
            },
            b'*' | b'~' | b'%' => match length(body)? {
                (None, rest) => (Token::Nil, rest),
                (Some(pairs), rest) if kind == b'%' => (Token::Map(pairs.saturating_mul(2)), rest),
                (Some(values), rest) => (Token::List(values), rest),
            },
            b'+' | b':' | b',' | b'(' | b'#' | b'-' | b'_' => {
                let end = body.iter().take(LONGEST_LINE).position(|&byte| byte == b'\r');
                let stop =
                    if body.len() < LONGEST_LINE { Stop::Incomplete } else { Stop::Malformed };
                let (line, rest) = body.split_at(end.ok_or(stop)?);
                let token = match kind {
                    b'-' => Token::Error(line),
                    b'_' => Token::Nil,
                    _ => Token::Text(line),
                };
                (token, line_end(rest)?)
            }
            _ => return Err(Stop::Malformed),
        };
        self.rest = rest;
        Ok(token)
    }

    /// Passes over `values`, with all that they contain, and counts down what is left of them.
    fn pass(&mut self, values: &mut usize) -> Result<(), Stop> {
        while *values > 0 {
            let inner = match self.token()? {
                Token::List(inner) | Token::Map(inner) => inner,
                _ => 0,
            };
            *values = (*values - 1).checked_add(inner).ok_or(Stop::Malformed)?;
        }
        Ok(())
    }

    /// The bytes of the next whole value.
    pub(crate) fn value(&mut self) -> Result<&'a [u8], Stop> {
        let all = self.rest;
        self.pass(&mut 1)?;
        Ok(&all[..all.len() - self.rest.len()])
    }
}

#[inline]
fn line_end(bytes: &[u8]) -> Result<&[u8], Stop> {
    match bytes {
        [b'\r', b'\n', rest @ ..] => Ok(rest),
        [] | [b'\r'] => Err(Stop::Incomplete),
        _ => Err(Stop::Malformed),
    }
}

/// `None` for RESP2's nil.
#[inline]
pub(super) fn length(bytes: &[u8]) -> Result<(Option<usize>, &[u8]), Stop> {
    let mut length = 0_u64;
    for (place, &byte) in bytes.iter().enumerate() {
        match (byte, place) {
            (b'0'..=b'9', ..18) => length = length * 10 + u64::from(byte - b'0'),
            (b'-', 0) => {}
            (b'\r', 1..) => {
                let length = length.try_into().map_err(|_| Stop::Malformed)?;
                return Ok(((bytes[0] != b'-').then_some(length), line_end(&bytes[place..])?));
            }
            _ => return Err(Stop::Malformed),
        }
    }
    Err(Stop::Incomplete)
}

/// An entry ID, which is parsed for every message, and so without a detour through text.
#[inline]
pub(crate) fn parse_id(text: &[u8]) -> Option<Sequence> {
    let number = |digits: &[u8]| {
        digits.first()?;
        digits.iter().try_fold(0_u64, |number, digit| {
            let digit = digit.is_ascii_digit().then(|| digit - b'0')?;
            number.checked_mul(10)?.checked_add(digit.into())
        })
    };
    let dash = text.iter().rposition(|&byte| byte == b'-')?;
    Some(Sequence::pair(number(&text[..dash])?, number(&text[dash + 1..])?))
}

/// Finds where a number of replies end as their bytes trickle in, looking at each byte once.
pub(crate) struct Framer {
    pub(super) scanned: usize,
    pub(super) missing: usize,
}

impl Framer {
    pub(crate) fn of(replies: usize) -> Self {
        Self { scanned: 0, missing: replies }
    }

    /// `received` is what it was at the last call, and perhaps more.
    pub(crate) fn end_in(&mut self, received: &[u8]) -> Result<Option<usize>, Stop> {
        let mut scanner = Scanner { rest: &received[self.scanned..] };
        let passed = scanner.pass(&mut self.missing);
        self.scanned = received.len() - scanner.rest.len();
        match passed {
            Err(Stop::Incomplete) => Ok(None),
            passed => passed.map(|()| Some(self.scanned)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    fn any_reply() -> impl Strategy<Value = Vec<u8>> {
        let leaf = prop_oneof![
            "[$*\r\n0-9-]{0,12}".prop_map(|text| format!("${}\r\n{text}\r\n", text.len())),
            "[+:,#-][a-z 0-9]{0,8}\r\n|_\r\n|[$*]-1\r\n",
        ];
        let reply = leaf.prop_recursive(4, 40, 4, |inner| {
            prop_oneof![
                vec(inner.clone(), 0..4).prop_map(|all| format!(
                    "*{}\r\n{}",
                    all.len(),
                    all.concat()
                )),
                (inner.clone(), inner).prop_map(|(name, value)| format!("%1\r\n{name}{value}")),
            ]
        });
        reply.prop_map(String::into_bytes)
    }

    proptest! {
        #[test]
        fn replies_end_where_they_end_however_they_arrive(
            replies in vec(any_reply(), 1..4),
            next in any_reply(),
            step in 1..9_usize,
        ) {
            let (end, bytes) = (replies.concat().len(), [replies.concat(), next].concat());
            let mut framer = Framer::of(replies.len());
            for received in (0..end).step_by(step) {
                prop_assert_eq!(framer.end_in(&bytes[..received]), Ok(None));
            }
            prop_assert_eq!(framer.end_in(&bytes), Ok(Some(end)));
        }

        #[test]
        fn nothing_makes_it_panic(bytes in "([$*%=!+_-]|\r\n|[0-9]{1,20}|x){0,20}") {
            let end = Framer::of(1).end_in(bytes.as_bytes());
            prop_assert!(end.unwrap_or_default() <= Some(bytes.len()));
        }

        #[test]
        fn ids_are_read_as_sequences_are(text in "[0-9]{0,21}-[0-9+]{0,21}") {
            prop_assert_eq!(parse_id(text.as_bytes()), text.parse().ok());
        }
    }
}
