//! Bounds a reply of stream entries in bytes, which Redis can bound only by their number.
//!
//! Past the budget, an entry's fields are dropped as they arrive and only its ID is kept. Such a
//! *hollow* entry cannot be mistaken for a real one, which has at least one field. A script could
//! stop at the budget on the server, but would copy every entry through Lua, and a user who may only
//! read cannot run one. Closing the connection would lose the IDs that a work queue has claimed.

use bytes::{Buf, Bytes, BytesMut};

use super::{
    Framer, Scanner, Token, parse_id,
    scan::{Stop, length},
};

/// Takes the replies to one request off the front of a connection's buffer.
pub(crate) struct Sieve {
    framer: Framer,
    budget: usize,
    /// The replies so far, once they have passed the budget.
    kept: Option<BytesMut>,
    /// How many strings of a hollow entry are still to be dropped, after `bytes_to_drop`.
    strings_to_drop: usize,
    bytes_to_drop: usize,
}

impl Sieve {
    pub(crate) fn new(replies: usize, budget: Option<usize>) -> Self {
        Self {
            framer: Framer::of(replies),
            budget: budget.unwrap_or(usize::MAX),
            kept: None,
            strings_to_drop: 0,
            bytes_to_drop: 0,
        }
    }

    /// The replies, once all have arrived. `received` is as the last call left it, and perhaps longer.
    pub(crate) fn take(&mut self, received: &mut BytesMut) -> Result<Option<Bytes>, Stop> {
        let mut kept = match self.kept.take() {
            Some(kept) => kept,
            None => match self.framer.end_in(&received[..received.len().min(self.budget)])? {
                Some(end) => return Ok(Some(received.split_to(end).freeze())),
                None if received.len() <= self.budget => return Ok(None),
                None => received.split_to(self.framer.scanned),
            },
        };
        while self.framer.missing > 0 || self.strings_to_drop > 0 || self.bytes_to_drop > 0 {
            match self.sift(received, &mut kept) {
                Ok(used) => received.advance(used),
                Err(Stop::Incomplete) => {
                    self.kept = Some(kept);
                    return Ok(None);
                }
                Err(Stop::Malformed) => return Err(Stop::Malformed),
            }
        }
        Ok(Some(kept.freeze()))
    }

    /// Keeps or drops the next piece of `received`, and returns its length.
    fn sift(&mut self, received: &[u8], kept: &mut BytesMut) -> Result<usize, Stop> {
        let (&kind, body) = received.split_first().ok_or(Stop::Incomplete)?;
        if self.bytes_to_drop > 0 {
            let dropped = self.bytes_to_drop.min(received.len());
            self.bytes_to_drop -= dropped;
            return Ok(dropped);
        }
        if self.strings_to_drop > 0 {
            let (b'$', (Some(bytes), rest)) = (kind, length(body)?) else {
                return Err(Stop::Malformed);
            };
            self.strings_to_drop -= 1;
            self.bytes_to_drop = bytes.saturating_add(2);
            return Ok(received.len() - rest.len());
        }

        let mut scanner = Scanner { rest: received };
        let token = scanner.token()?;
        let mut used = received.len() - scanner.rest.len();
        let mut inner = if let Token::List(inner) | Token::Map(inner) = token { inner } else { 0 };
        let mut head = &received[..used];
        // An entry is a pair of an ID and a list of strings.
        if token == Token::List(2)
            && matches!(scanner.token()?, Token::Text(id) if parse_id(id).is_some())
            && let up_to_fields = &received[..received.len() - scanner.rest.len()]
            && let Token::List(strings @ 1..) | Token::Map(strings @ 1..) = scanner.token()?
            && *scanner.rest.first().ok_or(Stop::Incomplete)? == b'$'
        {
            kept.extend_from_slice(up_to_fields);
            (head, inner, self.strings_to_drop) = (b"*0\r\n", 0, strings);
            used = received.len() - scanner.rest.len();
        }
        kept.extend_from_slice(head);
        self.framer.missing =
            (self.framer.missing - 1).checked_add(inner).ok_or(Stop::Malformed)?;
        Ok(used)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    fn bulk(text: &str) -> String {
        format!("${}\r\n{text}\r\n", text.len())
    }

    proptest! {
        #[test]
        fn entries_that_begin_past_the_budget_keep_only_their_ids(
            entries in vec(vec("[$*\r\n12-]{0,30}", 1..5), 1..8),
            (budget, step) in (0..400_usize, 1..50_usize),
        ) {
            // The key looks like an ID, and the reply that follows belongs to another request.
            let start = format!("*1\r\n*2\r\n{}*{}\r\n", bulk("7-7"), entries.len());
            let (mut sent, mut expected) = (start.clone(), start);
            for (id, strings) in entries.iter().enumerate() {
                let head = format!("*2\r\n{}", bulk(&format!("{id}-0")));
                let all: String = strings.iter().map(|text| bulk(text)).collect();
                let fields = format!("*{}\r\n{all}", strings.len());
                let is_whole = sent.len() + "*2\r\n".len() <= budget;
                expected += &format!("{head}{}", if is_whole { &fields } else { "*0\r\n" });
                sent += &format!("{head}{fields}");
            }
            sent += ":1\r\n+next\r\n";

            let (mut sieve, mut received) = (Sieve::new(2, Some(budget)), BytesMut::new());
            let mut chunks = sent.as_bytes().chunks(step);
            let taken = chunks.find_map(|chunk| {
                received.extend_from_slice(chunk);
                sieve.take(&mut received).unwrap()
            });
            prop_assert_eq!(taken.unwrap(), expected + ":1\r\n");
            received.extend(chunks.flatten());
            prop_assert_eq!(received, "+next\r\n");
        }

        #[test]
        fn nothing_makes_it_panic(bytes in "([$*%_:-]|\r\n|[0-9]{1,20}|\\*2\r\n\\+1-1\r\n){0,20}") {
            _ = Sieve::new(1, Some(0)).take(&mut bytes.as_bytes().into());
        }
    }
}
