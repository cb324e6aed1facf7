//! Writes what the state's transaction cannot, before that commits.
//!
//! Its neighbours are written by the time that such a result is refused, so the record behind it cannot be
//! taken back. The failure policy then applies to the result.

use std::collections::BTreeSet;

use sea_streamer_types::{Delivery, Record, Result};

use super::Run;
use crate::{
    Summary,
    letter::{self, HOLDS},
    topology::{cause::Cause, context::DEAD_LETTERS, graph::NodeId},
};

/// A record on its way, with its cause, and a copy if that may become a dead letter.
type Sent = (NodeId, Delivery, Box<[u8]>, Option<Record>);

/// Returns the records for the transaction, if the task `has_transaction`.
pub(super) async fn send_elsewhere(
    run: &Run,
    records: Vec<(NodeId, Record)>,
    causes: Vec<Box<[u8]>>,
    has_transaction: bool,
    summary: &mut Summary,
) -> Result<Vec<(NodeId, Record)>> {
    if run.producers.is_empty() {
        return Ok(records);
    }
    let causes = causes.into_iter().chain(std::iter::repeat_with(Box::default));
    let (mut unsent, mut rest) = (Vec::from_iter(records.into_iter().zip(causes)), Vec::new());
    while !unsent.is_empty() {
        let (mut sent, mut used) = (Vec::<Sent>::new(), BTreeSet::new());
        for ((node, record), cause) in unsent.drain(..) {
            match run.producers.get(&node) {
                Some(producer)
                    if !has_transaction || !run.layout.destinations[&node].is_with_state =>
                {
                    let copy = run.policy.dead_letters.as_ref().map(|_| record.clone());
                    sent.push((node, producer.send(record).await?, cause, copy));
                    used.insert(node);
                }
                _ => rest.push((node, record)),
            }
        }
        let mut has_failed = false;
        for node in used {
            has_failed |= run.producers[&node].flush().await.is_err();
        }
        // The failure may be another task's.
        for (node, delivery, cause, copy) in sent.into_iter().filter(|_| has_failed) {
            let Err(error) = delivery.await else { continue };
            let letter = match (error.is_bad_record(), node) {
                (false, _) => return Err(error),
                (true, DEAD_LETTERS) => {
                    let is_kept = run.policy.is_kept(Cause::read(&cause).as_ref());
                    let plainer = copy.and_then(|letter| letter::plainer(letter, is_kept));
                    Some(plainer.ok_or_else(|| error.context("a dead letter was refused"))?)
                }
                (true, _) => {
                    let (cause, stream) =
                        (Cause::read(&cause), &run.layout.destinations[&node].stream);
                    let what = cause.as_ref().map_or("a record".to_owned(), Cause::to_string);
                    let error = error.context(format_args!("a result of {what} was refused"));
                    summary.emitted = summary.emitted.saturating_sub(1);
                    run.policy.give_up(cause, error, 0, summary, |addressed| {
                        let result = copy.unwrap_or_else(Record::tombstone);
                        letter::undated(
                            addressed(result).with_header(HOLDS, format!("a result for {stream}")),
                        )
                    })?
                }
            };
            unsent.extend(letter.map(|letter| ((DEAD_LETTERS, letter), cause)));
        }
    }
    Ok(rest)
}
