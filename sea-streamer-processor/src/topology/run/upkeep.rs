//! Brings a task's rows up to the topology that holds it, before that processes anything.
//!
//! A table that is made of others is filled from them. A topology that lacks such a table keeps the earlier
//! value of each row that it changes, so that the table can catch up exactly. Any other store that has
//! missed records is reported.

use std::collections::BTreeSet;

use sea_streamer_types::{Bytes, Error, ErrorKind, Result};

use super::{
    Run,
    catalog::{Catalog, Fill, State},
    layout::StagePlan,
    restore::from_json,
};
use crate::topology::{
    attempt::Subject,
    context::Context,
    derivation::Derivation,
    graph::Role,
    program::Program,
    state::{RowKey, Store},
};

const CATALOG: &[u8] = b"\xfecatalog";
const PAGE: usize = 256;

pub(super) struct Upkeep {
    catalog: Catalog,
    /// As it is stored.
    written: Catalog,
    is_done: bool,
    /// Whether the catalog has anything that this topology lacks.
    has_strangers: bool,
}

/// The earlier rows of a derivation's source: the byte 1 and the row, or 0 for none.
fn earlier_rows(derivation: &str) -> Store {
    Store::new(&format!(":before:{derivation}"))
}

impl Upkeep {
    pub(super) fn open(run: &Run, plan: &StagePlan, cx: &Context, is_new: bool) -> Result<Self> {
        let stored = cx.rows.read(CATALOG, from_json::<Catalog>)?.transpose()?;
        let written = stored.or(run.manifest.first.clone()).unwrap_or_else(|| run.catalog.clone());
        let mut catalog = if is_new { run.catalog.clone() } else { written.clone() };
        let task = plan.task_name(cx.shard);
        for (name, ours) in &run.catalog.parts {
            let Some(found) = catalog.parts.insert(name.clone(), ours.clone()) else { continue };
            if found.state == State::Purged || found.version > ours.version {
                let problem = format!(
                    "a later deployment has migrated or purged {name:?} in task {task:?}; run that one"
                );
                return Err(Error::new(ErrorKind::Unsupported, problem));
            }
            if found.state == State::Stale && must_see_each_record(run, plan, name) {
                run.report_loss(Error::new(ErrorKind::DataLoss, format!(
                    "{:?} has missed the records that task {task:?} processed under a topology without it; \
                     it goes on from the rows that it had. To begin anew, retire it and use another name",
                    name.trim_start_matches(':')
                )));
            }
        }
        for (derivation, _) in &run.fills {
            let fresh =
                Fill { next: Some(Vec::new()), ..run.catalog.fills[&derivation.name].clone() };
            catalog.fills.entry(derivation.name.clone()).or_insert(fresh);
        }
        let has_strangers = catalog.parts.keys().any(|name| !run.catalog.parts.contains_key(name));
        Ok(Self { catalog, written, is_done: false, has_strangers })
    }

    /// Returns false if it has to be called again after a commit.
    pub(super) fn catch_up(&mut self, run: &Run, cx: &mut Context) -> Result<bool> {
        if !self.is_done {
            self.is_done = self.purge(run, cx)? && self.fill_all(run, cx)?;
        }
        Ok(self.is_done)
    }

    fn purge(&mut self, run: &Run, cx: &mut Context) -> Result<bool> {
        for name in &run.manifest.purged {
            let Some(part) =
                self.catalog.parts.get_mut(name).filter(|it| it.state != State::Purged)
            else {
                continue;
            };
            let fills = self.catalog.fills.iter().filter(|(_, fill)| fill.target == *name);
            for store in fills.map(|(fill, _)| earlier_rows(fill)).chain([Store::new(name)]) {
                let mut start = store.whole(b"");
                while let page @ [.., (last, _)] =
                    &cx.rows.scan(&start, &store.whole(b"\xff"), PAGE)?[..]
                {
                    page.iter().try_for_each(|(key, _)| cx.rows.delete(key))?;
                    start = RowKey::from_slice(last);
                    if cx.is_full() {
                        return Ok(false);
                    }
                }
            }
            part.state = State::Purged;
            self.catalog.fills.retain(|_, fill| fill.target != *name);
        }
        Ok(true)
    }

    fn fill_all(&mut self, run: &Run, cx: &mut Context) -> Result<bool> {
        for (derivation, program) in &run.fills {
            if let Some(fill) = self.catalog.fills.get_mut(&derivation.name)
                && !catch_up(fill, derivation, program, cx)?
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Call it before each commit, with the committed rows in sight.
    pub(super) fn seal(&mut self, run: &Run, cx: &mut Context) -> Result<()> {
        if self.has_strangers && cx.attempts.count > 0 {
            self.note_what_is_missed(run, cx)?;
        }
        if self.catalog != self.written {
            let mut row = serde_json::json!(self.catalog);
            row["version"] = 1.into();
            cx.rows.put(CATALOG, row.to_string().into());
            self.written = self.catalog.clone();
        }
        Ok(())
    }

    fn note_what_is_missed(&mut self, run: &Run, cx: &mut Context) -> Result<()> {
        for (name, part) in &mut self.catalog.parts {
            if part.state == State::Current && !run.catalog.parts.contains_key(name) {
                part.state = State::Stale;
            }
        }
        let is_ours = |name: &String| run.catalog.fills.contains_key(name);
        for (name, fill) in self.catalog.fills.iter_mut().filter(|(name, _)| !is_ours(name)) {
            let (source, earlier) = (Store::new(&fill.source), earlier_rows(name));
            let (start, end) = source.all_rows();
            for row in cx.rows.changed_keys(&start, &end) {
                let copy = earlier.whole(source.name_in(&row));
                if cx.rows.read(&copy, |_| ())?.is_none() {
                    let image = cx.rows.read_earlier(&row, |row| [&[1], row].concat())?;
                    cx.rows.put(&copy, image.unwrap_or(vec![0]).into());
                    fill.is_stale = true;
                }
            }
        }
        Ok(())
    }
}

/// Whether this stage feeds the part, and nothing could make up for a record that it has missed.
fn must_see_each_record(run: &Run, plan: &StagePlan, name: &str) -> bool {
    let derived = run.fills.iter().flat_map(|(it, _)| it.path.iter().chain([&it.target]));
    let derived: BTreeSet<_> = derived.collect();
    run.graph.nodes.iter().enumerate().any(|(id, node)| {
        let is_fed_here = match node.role {
            Role::Repartition(_) => {
                run.layout.destinations.contains_key(&id)
                    && plan.nodes.contains(&node.parents[0].node)
            }
            _ => plan.nodes.contains(&id),
        };
        is_fed_here && !derived.contains(&id) && Catalog::name_of(node).as_deref() == Some(name)
    })
}

/// Returns false if it has to be called again after a commit.
fn catch_up(
    fill: &mut Fill,
    derivation: &Derivation,
    program: &Program,
    cx: &mut Context,
) -> Result<bool> {
    let (source, earlier) = (&derivation.source_store, earlier_rows(&derivation.name));
    let replay = |cx: &mut Context, key: &[u8], old: Option<&[u8]>| {
        let (row, savepoint) = (source.row(key), cx.settle());
        let new = cx.rows.read(&row, Bytes::copy_from_slice)?;
        let subject = Subject::Stored { what: "the row of", store: source, key, row: &row };
        let emit = &program.replays[&derivation.source];
        cx.attempt(subject, savepoint, |cx| emit(cx, key, [old, new.as_deref()])).map(drop)
    };
    let (mut start, end) = earlier.all_rows();
    while fill.is_stale {
        let page = cx.rows.scan(&start, &end, PAGE)?;
        fill.is_stale = !page.is_empty();
        for (copy, image) in page {
            if cx.is_full() {
                return Ok(false);
            }
            let key = &earlier.name_in(&copy)[1..];
            // The target has never had a row that the filling has yet to reach.
            if fill.next.as_ref().is_none_or(|next| key < next.as_slice()) {
                replay(cx, key, image.strip_prefix(&[1]))?;
            }
            cx.rows.delete(&copy)?;
            start = RowKey::from_slice(&copy);
        }
    }
    while let Some(next) = &fill.next {
        let page = cx.rows.scan(&source.row(next), &source.all_rows().1, PAGE)?;
        fill.next.take_if(|_| page.is_empty());
        for (row, _) in page {
            if cx.is_full() {
                return Ok(false);
            }
            let key = &source.name_in(&row)[1..];
            replay(cx, key, None)?;
            fill.next = Some([key, &[0]].concat());
        }
    }
    Ok(true)
}
