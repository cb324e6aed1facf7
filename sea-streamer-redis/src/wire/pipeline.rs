//! Commands, encoded as they are added.

use std::ops::Range;

use crate::{
    page::READ_BYTES,
    slot::{self, Slot},
};

/// Twice what a read aims at, so that ordinary variation stays within it.
const SIEVE_BUDGET: usize = 2 * READ_BYTES;

#[derive(Clone, Default)]
pub(crate) struct Pipeline {
    pub(crate) bytes: Vec<u8>,
    pub(crate) units: Vec<Unit>,
    pub(crate) confirm: Option<Confirm>,
    /// The bytes of each node's replies after which entries are made hollow.
    pub(crate) budget: Option<usize>,
    /// Where the last command starts, and how many arguments it has so far.
    last: (usize, usize),
    is_in_transaction: bool,
}

/// Commands that go to one node together and have one result: a single command, or a transaction.
#[derive(Clone)]
pub(crate) struct Unit {
    pub(crate) bytes: Range<usize>,
    pub(crate) replies: usize,
    pub(crate) slot: Option<Slot>,
}

/// What has to reach the replicas or the disk, if the URL asks for that.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Confirm {
    Writes,
    Reads,
}

impl Pipeline {
    pub(crate) fn new() -> Self {
        Self::default()
    }

    pub(crate) fn confirming(confirm: Confirm) -> Self {
        Self { confirm: Some(confirm), ..Self::default() }
    }

    /// Has the entries in its replies bounded in bytes, by a [`Sieve`](super::Sieve).
    pub(crate) fn sieved(self) -> Self {
        Self { budget: Some(SIEVE_BUDGET), ..self }
    }

    pub(crate) fn replies(&self) -> usize {
        self.units.iter().map(|unit| unit.replies).sum()
    }

    fn begin(&mut self, arguments: usize) {
        let start = self.bytes.len();
        match self.units.last_mut().filter(|_| self.is_in_transaction) {
            Some(unit) => unit.replies += 1,
            None => self.units.push(Unit { bytes: start..start, replies: 1, slot: None }),
        }
        self.last = (start, arguments);
        header(&mut self.bytes, b'*', arguments);
    }

    fn end(&mut self, slot: Option<Slot>) -> &mut Self {
        if let Some(unit) = self.units.last_mut() {
            (unit.bytes.end, unit.slot) = (self.bytes.len(), unit.slot.or(slot));
        }
        self
    }

    /// Begins a command.
    pub(crate) fn cmd(&mut self, words: impl Arguments) -> &mut Self {
        self.begin(0);
        self.arg(words)
    }

    /// Adds a whole command, more quickly than argument by argument.
    #[inline]
    pub(crate) fn whole(&mut self, slot: Slot, arguments: &[&[u8]]) {
        self.begin(arguments.len());
        arguments.iter().for_each(|argument| bulk(&mut self.bytes, argument));
        self.end(Some(slot));
    }

    pub(crate) fn arg(&mut self, arguments: impl Arguments) -> &mut Self {
        self.args(|each| arguments.each(each))
    }

    /// Adds whatever `give` passes to the function that it is called with.
    pub(crate) fn args(&mut self, give: impl FnOnce(&mut dyn FnMut(&[u8]))) -> &mut Self {
        let (start, before) = self.last;
        give(&mut |argument| {
            bulk(&mut self.bytes, argument);
            self.last.1 += 1;
        });
        let digits = start + 1..start + 1 + itoa::Buffer::new().format(before).len();
        self.bytes.splice(digits, itoa::Buffer::new().format(self.last.1).bytes());
        self.end(None)
    }

    /// Adds an argument that also decides which node the command goes to.
    pub(crate) fn key(&mut self, key: &str) -> &mut Self {
        self.arg(key).end(Some(slot::of(key)))
    }

    /// [`key`](Self::key) for several, which must share a slot.
    pub(crate) fn keys(&mut self, keys: &[impl AsRef<str>]) -> &mut Self {
        self.args(|each| keys.iter().for_each(|key| each(key.as_ref().as_bytes())))
            .end(keys.first().map(|key| slot::of(key.as_ref())))
    }

    pub(crate) fn eval(&mut self, script: &str, keys: &[impl AsRef<str>]) -> &mut Self {
        self.cmd(("EVAL", script, keys.len())).keys(keys)
    }

    /// Its result is that of `EXEC`, or the refusal that discarded it.
    pub(crate) fn transaction(&mut self, commands: impl FnOnce(&mut Self)) -> &mut Self {
        self.cmd("MULTI").is_in_transaction = true;
        commands(self);
        self.cmd("EXEC").is_in_transaction = false;
        self
    }
}

#[inline]
fn header(out: &mut Vec<u8>, kind: u8, length: usize) {
    if let Ok(digit @ ..10) = u8::try_from(length) {
        return out.extend_from_slice(&[kind, b'0' + digit, b'\r', b'\n']);
    }
    out.push(kind);
    out.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
    out.extend_from_slice(b"\r\n");
}

#[inline]
fn bulk(out: &mut Vec<u8>, bytes: &[u8]) {
    header(out, b'$', bytes.len());
    out.extend_from_slice(bytes);
    out.extend_from_slice(b"\r\n");
}

/// Any number of arguments.
pub(crate) trait Arguments {
    fn each(&self, each: &mut dyn FnMut(&[u8]));
}

impl Arguments for str {
    fn each(&self, each: &mut dyn FnMut(&[u8])) {
        each(self.as_bytes());
    }
}

impl Arguments for String {
    fn each(&self, each: &mut dyn FnMut(&[u8])) {
        each(self.as_bytes());
    }
}

impl Arguments for [u8] {
    fn each(&self, each: &mut dyn FnMut(&[u8])) {
        each(self);
    }
}

impl<T: Arguments + ?Sized> Arguments for &T {
    fn each(&self, each: &mut dyn FnMut(&[u8])) {
        T::each(self, each);
    }
}

impl<T: Arguments> Arguments for Option<T> {
    fn each(&self, each: &mut dyn FnMut(&[u8])) {
        self.iter().for_each(|arguments| arguments.each(each));
    }
}

impl<T: Arguments> Arguments for Vec<T> {
    fn each(&self, each: &mut dyn FnMut(&[u8])) {
        self.iter().for_each(|arguments| arguments.each(each));
    }
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Arguments for $number {
            fn each(&self, each: &mut dyn FnMut(&[u8])) {
                each(itoa::Buffer::new().format(*self).as_bytes());
            }
        }
    )*};
}
numbers!(i32, u32, u64, usize);

macro_rules! tuples {
    ($(($($part:ident $place:tt),*))*) => {$(
        impl<$($part: Arguments),*> Arguments for ($($part,)*) {
            fn each(&self, each: &mut dyn FnMut(&[u8])) {
                $(self.$place.each(each);)*
            }
        }
    )*};
}
tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4));

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::wire::{Scanner, Token};

    proptest! {
        #[test]
        fn arguments_arrive_as_given(commands in vec(vec("[$*\r\n 0-9]{0,12}", 1..120), 1..4)) {
            let mut pipeline = Pipeline::new();
            for command in &commands {
                pipeline.cmd(&command[0]);
                command[1..].chunks(7).for_each(|some| _ = pipeline.arg(some.to_vec()));
            }
            for (command, unit) in commands.iter().zip(&pipeline.units) {
                let mut scanner = Scanner { rest: &pipeline.bytes[unit.bytes.clone()] };
                prop_assert_eq!(scanner.token(), Ok(Token::List(command.len())));
                for argument in command {
                    prop_assert_eq!(scanner.token(), Ok(Token::Text(argument.as_bytes())));
                }
                prop_assert!(scanner.rest.is_empty());
            }
        }
    }
}
