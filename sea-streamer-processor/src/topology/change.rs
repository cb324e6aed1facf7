//! What flows from a table to the tables that are made of it.

use sea_streamer_types::Result;
use serde::{Deserialize, Serialize};

use super::{Meta, Value, context::Context, program::Outlet};

/// An update of one row. `Option` would not survive storage if `V` were one too.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Change<V> {
    Add(V),
    Remove(V),
    Replace(V, V),
}

impl<V: Value> Change<V> {
    pub(super) fn parts(change: Option<Self>) -> (Option<V>, Option<V>) {
        match change {
            Some(Self::Add(new)) => (None, Some(new)),
            Some(Self::Remove(old)) => (Some(old), None),
            Some(Self::Replace(old, new)) => (Some(old), Some(new)),
            None => (None, None),
        }
    }

    pub(super) fn map<U>(self, convert: impl Fn(V) -> U) -> Change<U> {
        match self {
            Self::Add(new) => Change::Add(convert(new)),
            Self::Remove(old) => Change::Remove(convert(old)),
            Self::Replace(old, new) => Change::Replace(convert(old), convert(new)),
        }
    }

    /// Emits nothing for a row that neither was nor is.
    pub(super) fn emit(
        out: &Outlet<Self>,
        cx: &mut Context,
        meta: Meta,
        old: Option<V>,
        new: Option<V>,
    ) -> Result<()> {
        let change = match (old, new) {
            (None, Some(new)) => Self::Add(new),
            (Some(old), None) => Self::Remove(old),
            (Some(old), Some(new)) => Self::Replace(old, new),
            (None, None) => return Ok(()),
        };
        out.emit(cx, meta, Some(change))
    }
}
