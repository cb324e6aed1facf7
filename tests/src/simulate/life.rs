//! What the years do to the ledger, and whether its books are right afterwards.

use sea_streamer::{Message, ShardId, shard_for_key};
use sea_streamer_tests::ledger::{Books, OUTPUTS};

use crate::{
    journal::{self, note},
    programs::Role,
    verdict::Tally,
    world::World,
};

pub(crate) fn grow(world: &mut World) {
    world.style.shards *= fastrand::u32(2..=3);
    note(format_args!("the input grows to {} shards", world.style.shards));
    world.servers.input.grow("in", world.style.shards);
}

/// Only some instances are restarted, so versions run side by side. None goes back behind the migration.
pub(crate) fn deploy(world: &mut World) {
    let ledgers = world.slots.iter().filter(|slot| slot.role == Role::Ledger);
    // Only what has run can be rolled back to, and no store comes back after missing the split of a single task.
    let may_go_on =
        ledgers.flat_map(|slot| &slot.instance).any(|it| it.version == Some(2) && it.was_ready)
            && world.servers.output.end(&ShardId::new("ledgers.sizes.repartition", 0)) > 0;
    world.style.version = Some(if world.style.version == Some(2) && may_go_on { 3 } else { 2 });
    note(format_args!("version {:?} is deployed", world.style.version));
    let ledgers = world.slots.iter().filter(|slot| slot.role == Role::Ledger && fastrand::bool());
    ledgers.flat_map(|slot| &slot.instance).for_each(|instance| instance.stop.cancel());
}

pub(crate) fn is_caught_up(world: &World) -> bool {
    let (input, group) = (&world.servers.input, Role::Ledger.group());
    let is_at_end =
        |shard| input.position(shard, &group).map_or(0, |at| at.next.parts().0) == input.end(shard);
    world.input_shards().iter().all(is_at_end)
}

pub(crate) fn judge(world: &World) -> (Tally, Vec<String>) {
    let input = world.servers.input.messages("in");
    let outputs = OUTPUTS.map(|output| (output, world.servers.output.messages(output))).into();
    let books = Books {
        input: &input,
        outputs,
        version: world.style.version.unwrap_or(1),
        refuses_long_results: true,
    };
    let mut problems = books.differences();
    for stray in books.strays() {
        let is_it = |it: &&Message| it.payload() == stray.payload();
        let home = shard_for_key(stray.key().unwrap_or_default(), world.style.shards);
        if input.iter().find(is_it).is_none_or(|message| message.shard() == home) {
            problems.push(format!("{:?} was in its shard, and failed for its place", stray.text()));
        }
    }
    let reports = journal::with(|journal| journal.reports.len() as u64);
    problems.extend((reports > 0).then(|| "a loss was reported, and there was none".to_owned()));
    let (receipts, dead_letters) = (input.len() as u64, books.outputs["rejected"].len() as u64);
    (
        Tally {
            runs: 1,
            receipts,
            reports,
            refusals: world.refusals,
            dead_letters,
            ..Tally::default()
        },
        problems,
    )
}
