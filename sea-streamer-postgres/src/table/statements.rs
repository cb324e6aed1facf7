//! A run of changes as two statements. Values are parameters, and names come from the catalog.

use std::{borrow::Cow, collections::HashSet};

use sea_streamer_sql::table::{Change, JSON_NULLS, quoted, text_of};
use sea_streamer_types::{Record, Result};

use super::catalog::{Column, Kind, Table};
use crate::connection::Call;

/// One row's values as the server is given them. The outer `None` is a column that is not written.
type Values<'a> = Vec<Option<Option<Cow<'a, str>>>>;

/// Changes whose upserts all give the same columns.
#[derive(Default)]
struct Run<'a> {
    /// The places of those columns, once there is an upsert.
    columns: Option<Vec<usize>>,
    /// Each with whether it is a deletion.
    rows: Vec<(bool, Values<'a>)>,
}

impl Column {
    fn parameter<'a>(
        &self,
        json: Cow<'a, str>,
        is_json_null: bool,
    ) -> Result<Option<Cow<'a, str>>> {
        Ok(match (self.kind, json) {
            (Kind::Json, json) if is_json_null || !self.is_nullable => Some(json),
            (_, json) if json == "null" => None,
            (Kind::Json, json) => Some(json),
            (Kind::Structured, json) => Some(format!("{{\"v\":{json}}}").into()),
            (Kind::Scalar, Cow::Borrowed(json)) => Some(text_of(json)?),
            (Kind::Scalar, Cow::Owned(json)) => Some(text_of(&json)?.into_owned().into()),
        })
    }

    /// The value that the parameter `text` stands for.
    fn expression(&self, text: &str) -> String {
        match self.kind {
            Kind::Structured => {
                format!("(SELECT v FROM json_to_record({text}::json) AS j (v {}))", self.full_type)
            }
            _ => format!("{text}::{}", self.bare_type),
        }
    }
}

impl Table {
    /// With `trusts_text`, keys whose texts differ are taken to differ, and the server refuses if they do not.
    pub(super) fn calls<'a>(
        &self,
        trusts_text: bool,
        records: impl Iterator<Item = &'a Record>,
    ) -> Result<Vec<Call<'a>>> {
        let (mut calls, mut run) = (Vec::new(), Run::default());
        for record in records {
            let (is_deletion, values) = self.values_of(record)?;
            let given = || (0..values.len()).filter(|&place| values[place].is_some());
            if !is_deletion
                && !run.columns.as_ref().is_some_and(|columns| given().eq(columns.iter().copied()))
            {
                if run.columns.is_some() {
                    self.finish(std::mem::take(&mut run), trusts_text, &mut calls);
                }
                run.columns = Some(given().collect());
            }
            run.rows.push((is_deletion, values));
        }
        self.finish(run, trusts_text, &mut calls);
        Ok(calls)
    }

    fn values_of<'a>(&self, record: &'a Record) -> Result<(bool, Values<'a>)> {
        let Change { is_deletion, values } = self.shape.change(record)?;
        let header = record.headers().iter().rfind(|header| header.name() == JSON_NULLS);
        let json_nulls: Vec<String> = header
            .and_then(|header| serde_json::from_slice(header.value()?).ok())
            .unwrap_or_default();
        let value = |((json, column), name): ((Option<_>, &Column), _)| {
            let json = json.filter(|_| !column.is_generated);
            json.map(|json| column.parameter(json, json_nulls.contains(name))).transpose()
        };
        let values = values.into_iter().zip(&self.columns).zip(&self.shape.names).map(value);
        Ok((is_deletion, values.collect::<Result<_>>()?))
    }

    /// Deletes each key that is ever deleted, and then writes each key's last change unless that is a deletion.
    /// This has the effect of the changes one by one. Only the server knows which keys are equal.
    fn finish<'a>(
        &self,
        Run { columns, mut rows }: Run<'a>,
        trusts_text: bool,
        calls: &mut Vec<Call<'a>>,
    ) {
        let has_deletions = rows.iter().any(|(is_deletion, _)| *is_deletion);
        if has_deletions {
            let keys = |&place: &usize| {
                let deletions = rows.iter().filter(|(is_deletion, _)| *is_deletion);
                Box::new(Vec::from_iter(
                    deletions.map(|(_, values)| values[place].clone().flatten()),
                )) as _
            };
            calls.push(Call {
                sql: self.deletion().into(),
                values: self.shape.key.iter().map(keys).collect(),
            });
        }
        if let Some(columns) = columns {
            let deletions = Vec::from_iter(rows.iter().map(|(is_deletion, _)| *is_deletion));
            let mut keys = HashSet::with_capacity(rows.len());
            let key_of =
                |values| Vec::from_iter(self.shape.key.iter().map(|&it| <[_]>::get(values, it)));
            let is_plain = trusts_text
                && !has_deletions
                && rows.iter().all(|(_, values)| keys.insert(key_of(values)));
            let column = |&place: &usize| {
                Box::new(Vec::from_iter(
                    rows.iter_mut().map(|(_, values)| values[place].take().flatten()),
                )) as _
            };
            let mut call = Call {
                sql: self.upsert(&columns, is_plain).into(),
                values: columns.iter().map(column).collect(),
            };
            call.values.extend((!is_plain).then(|| Box::new(deletions) as _));
            calls.push(call);
        }
    }

    fn name_of(&self, place: usize) -> String {
        quoted(&self.shape.names[place])
    }

    fn value_of(&self, place: usize) -> String {
        self.columns[place].expression(&format!("r.c{place}"))
    }

    fn deletion(&self) -> String {
        let is_equal = |place| format!("t.{} = {}", self.name_of(place), self.value_of(place));
        let condition = joined(&self.shape.key, " AND ", is_equal);
        format!(
            "DELETE FROM {} t USING (SELECT {}) r WHERE {condition}",
            self.name,
            unnested(&self.shape.key)
        )
    }

    /// Picking each key's last change takes a sort, which plain rows are spared.
    fn upsert(&self, columns: &[usize], is_plain: bool) -> String {
        let (key, deletions) = (&self.shape.key, columns.len() + 1);
        let is_updated =
            |place: &usize| !key.contains(place) && !self.columns[*place].is_always_identity;
        let updated = Vec::from_iter(columns.iter().copied().filter(is_updated));
        let assignments =
            joined(&updated, ", ", |place| format!("{0} = excluded.{0}", self.name_of(place)));
        let (parameters, key_values) =
            (unnested(columns), joined(key, ", ", |place| self.value_of(place)));
        let rows = match is_plain {
            true => format!("(SELECT {parameters}) r"),
            false => format!(
                "(SELECT DISTINCT ON ({key_values}) * FROM (
                      SELECT {parameters}, unnest(${deletions}::bool[]) AS is_deletion,
                             generate_series(1, cardinality(${deletions}::bool[])) AS place) r
                  ORDER BY {key_values}, place DESC) r WHERE NOT is_deletion"
            ),
        };
        format!(
            "INSERT INTO {table} ({names}) OVERRIDING SYSTEM VALUE SELECT {values} FROM {rows} ON CONFLICT ({key_names}) DO {action}",
            table = self.name,
            names = joined(columns, ", ", |place| self.name_of(place)),
            values = joined(columns, ", ", |place| self.value_of(place)),
            key_names = joined(key, ", ", |place| self.name_of(place)),
            action = if updated.is_empty() {
                "NOTHING".to_owned()
            } else {
                format!("UPDATE SET {assignments}")
            },
        )
    }
}

fn joined(places: &[usize], separator: &str, text: impl Fn(usize) -> String) -> String {
    Vec::from_iter(places.iter().map(|&place| text(place))).join(separator)
}

/// A parameter for each of these columns, as rows.
fn unnested(columns: &[usize]) -> String {
    let column = |(place, number)| format!("unnest(${number}::text[]) AS c{place}");
    Vec::from_iter(columns.iter().zip(1..).map(column)).join(", ")
}
