//! Messages to acknowledge together, without the messages.

use std::ops::Range;

use crate::{
    Acker, Message,
    model::ticket::{Epoch, Ticket},
};

/// What it takes to acknowledge some messages, without keeping them.
#[derive(Debug, Default)]
pub struct Tickets(Vec<(Epoch, Range<u64>)>);

impl Tickets {
    /// Adds one message.
    #[inline]
    pub fn add(&mut self, message: &Message) {
        let Ticket { epoch, number, .. } = message.ticket;
        match self.0.last_mut() {
            _ if epoch == Epoch::default() => {}
            Some((last, numbers)) if *last == epoch && numbers.end == number => numbers.end += 1,
            _ => self.0.push((epoch, number..number + 1)),
        }
    }

    /// Acknowledges them all.
    pub fn acknowledge(self, acker: &Acker) {
        let each = |(epoch, numbers): (_, Range<_>)| {
            numbers.map(move |number| Ticket { epoch, number, ..Ticket::default() })
        };
        acker.0.ack_tickets(self.0.into_iter().flat_map(each));
    }
}
