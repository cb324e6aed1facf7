//! Avro's binary encoding of one value.

mod from_json;
mod resolve;
#[cfg(test)]
mod tests;
mod to_json;
mod variants;

use std::{fmt::Write, sync::LazyLock};

use apache_avro::{
    Schema,
    reader::datum::GenericDatumReader,
    schema::{ResolvedSchema, SchemaKind},
    types::Value,
    writer::datum::GenericDatumWriter,
};
use sea_streamer_types::{BoxError, Result};
use serde::{Serialize, de::DeserializeOwned};

use crate::{SchemaError, error::misfit, schema::Dependencies};

const NAMED_BRANCHES: &str = " with named branches";

/// The library's own limit would end a list of records at its eleventh. It is one for the whole process.
static DEEPEST: LazyLock<usize> =
    LazyLock::new(|| apache_avro::util::max_decode_recursion_depth(128));

/// Runs `read` with stack enough for [`DEEPEST`] levels. Unoptimised, each takes some 35 KiB.
fn with_stack<T>(read: impl FnOnce() -> T) -> T {
    const NEEDED: usize = if cfg!(debug_assertions) { 8 << 20 } else { 1 << 20 };
    stacker::maybe_grow(NEEDED, 2 * NEEDED, read)
}

struct Tools<'a> {
    root: &'a Schema,
    names: ResolvedSchema<'a>,
    reader: GenericDatumReader<'a>,
    writer: GenericDatumWriter<'a>,
}

self_cell::self_cell!(
    struct Prepared {
        owner: (Schema, Vec<Schema>),
        #[covariant]
        dependent: Tools,
    }
);

pub(crate) struct Avro {
    prepared: Prepared,
    /// The same for two schemas that have no resolving to do between them.
    layout: u128,
    /// Whether a union has a named type beside some other than null.
    has_named_branches: bool,
}

impl Avro {
    pub(crate) fn new(text: &str, others: &Dependencies) -> Result<Self, BoxError> {
        LazyLock::force(&DEEPEST);
        let mut texts: Vec<&str> = Vec::new();
        // Two names may lead to one schema, which defines both.
        others
            .iter()
            .for_each(|(_, text)| texts.extend((!texts.contains(&&**text)).then_some(&**text)));
        let prepared =
            Prepared::try_new(Schema::parse_str_with_list(text, texts)?, |(root, others)| {
                let names =
                    ResolvedSchema::new_with_schemata(others.iter().chain([root]).collect())?;
                let reader = GenericDatumReader::builder(root)
                    .resolved_writer_schemata(names.clone())
                    .build()?;
                let writer = GenericDatumWriter::builder(root)
                    .resolved_schemata(names.clone())
                    .validate(false)
                    .build()?;
                Ok::<_, apache_avro::Error>(Tools { root, names, reader, writer })
            })?;
        let mut avro = Self { prepared, layout: 0, has_named_branches: false };
        let mut layout = String::new();
        avro.describe(avro.tools().root, &mut Vec::new(), &mut layout)?;
        avro.has_named_branches = layout.contains(NAMED_BRANCHES);
        avro.layout = xxhash_rust::xxh3::xxh3_128(layout.as_bytes());
        Ok(avro)
    }

    fn tools(&self) -> &Tools<'_> {
        self.prepared.borrow_dependent()
    }

    /// What a name stands for.
    fn defined<'a>(&'a self, schema: &'a Schema) -> &'a Schema {
        let Schema::Ref { name } = schema else { return schema };
        self.tools().names.get_names().get(name).map_or(schema, |found| found)
    }

    /// All that decides how bytes are read, wherever a type is defined, and without documentation or defaults.
    fn describe(
        &self,
        schema: &Schema,
        seen: &mut Vec<String>,
        out: &mut String,
    ) -> std::fmt::Result {
        let schema = self.defined(schema);
        write!(out, "({:?}", SchemaKind::from(schema))?;
        if let Some(name) = schema.name().map(|name| name.fullname(None)) {
            write!(out, " {name}")?;
            if seen.contains(&name) {
                return out.write_char(')');
            }
            seen.push(name);
        }
        if let Schema::Union(union) = schema
            && union.variants().len() > 1 + usize::from(union.is_nullable())
            && union.variants().iter().any(|branch| branch.name().is_some())
        {
            out.write_str(NAMED_BRANCHES)?;
        }
        match schema {
            Schema::Record(record) => record.fields.iter().try_for_each(|field| {
                write!(out, " {}", field.name)
                    .and_then(|()| self.describe(&field.schema, seen, out))
            }),
            Schema::Union(union) => {
                union.variants().iter().try_for_each(|it| self.describe(it, seen, out))
            }
            Schema::Array(array) => self.describe(&array.items, seen, out),
            Schema::Map(map) => self.describe(&map.types, seen, out),
            Schema::Enum(it) => write!(out, "{:?}", it.symbols),
            Schema::Fixed(fixed) => write!(out, " {}", fixed.size),
            Schema::Decimal(_) | Schema::Uuid(_) => write!(out, "{schema:?}"),
            _ => Ok(()),
        }?;
        out.write_char(')')
    }

    pub(crate) fn name(&self) -> Option<String> {
        self.tools().root.name().map(|name| name.fullname(None))
    }

    fn whole<T>(
        mut body: &[u8],
        read: impl FnOnce(&mut &[u8]) -> apache_avro::AvroResult<T>,
    ) -> Result<T> {
        let value = with_stack(|| read(&mut body)).map_err(|cause| match cause.to_string() {
            words if words.contains("`deserialize_identifier`") => misfit(
                "a record needs a struct; for a value of any shape, use the codec's json_text()",
            ),
            words => misfit(words),
        })?;
        if body.is_empty() {
            Ok(value)
        } else {
            Err(misfit(format_args!("{} bytes are left over", body.len())))
        }
    }

    /// The value in `body`, which was written with this schema, as `reader` has it.
    fn value(&self, body: &[u8], reader: &Self) -> Result<Value> {
        let value = Self::whole(body, |body| self.tools().reader.read_value(body))?;
        if self.layout == reader.layout { Ok(value) } else { resolve::resolve(value, self, reader) }
    }

    #[inline]
    pub(crate) fn read<T: DeserializeOwned>(&self, body: &[u8], reader: &Self) -> Result<T> {
        let Tools { reader: deserializer, writer, .. } = reader.tools();
        if self.layout == reader.layout {
            return Self::whole(body, |body| deserializer.read_deser(body));
        }
        // Written again, so that a type is read in the same way whichever schema it came with.
        let body = writer.write_value_to_vec(self.value(body, reader)?).map_err(misfit)?;
        Self::whole(&body, |body| deserializer.read_deser(body))
    }

    pub(crate) fn write(&self, value: &impl Serialize, into: &mut Vec<u8>) -> Result<()> {
        let start = into.len();
        self.tools().writer.write_ser(into, value).map_err(misfit)?;
        let Some(Ok(json)) = self.has_named_branches.then(|| serde_json::to_value(value)) else {
            return Ok(());
        };
        match variants::misplaced(self, self.tools().root, &self.value(&into[start..], self)?, &json) {
            Some(name) => Err(SchemaError::Incompatible.because(format_args!(
                "the variant {name} has another place in its enum than in the union; give them the same order"
            ))),
            None => Ok(()),
        }
    }

    pub(crate) fn to_json(&self, body: &[u8], reader: &Self) -> Result<Vec<u8>> {
        let mut json = Vec::new();
        to_json::write(reader, reader.tools().root, self.value(body, reader)?, &mut json)
            .map(|()| json)
    }

    pub(crate) fn write_json(&self, json: &[u8], into: &mut Vec<u8>) -> Result<()> {
        let value = from_json::document(self, serde_json::from_slice(json).map_err(misfit)?)?;
        self.tools().writer.write_value_ref(into, &value).map(drop).map_err(misfit)
    }
}
