//! Protobuf: a file of message types, as text or as a descriptor in base64.

mod standard;

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::Message;
use prost_reflect::{
    Cardinality, DynamicMessage, FileDescriptor, MessageDescriptor, ReflectMessage,
    SerializeOptions, Value,
    prost_types::{DescriptorProto, FileDescriptorProto},
};
use protox::file::{File, FileResolver, GoogleFileResolver};
use sea_streamer_types::{BoxError, Result};

use crate::{SchemaError, error::misfit, schema::Dependencies};

const FILE_NAME: &str = "default.proto";

pub(crate) struct Protobuf {
    file: FileDescriptor,
    /// A map's entries are a nested type in a descriptor, and none in the text. Indexes count what the registry has.
    counts_maps: bool,
}

struct Files(Dependencies);

fn descriptor_in(text: &str) -> Option<FileDescriptorProto> {
    FileDescriptorProto::decode(&*BASE64_STANDARD.decode(text.trim()).ok()?).ok()
}

impl FileResolver for Files {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        let own = self.0.iter().find(|(known, _)| known == name).map(|(_, text)| text.clone());
        match own.or_else(|| standard::text_of(name)) {
            Some(text) => match descriptor_in(&text) {
                Some(file) => Ok(FileDescriptorProto { name: Some(name.into()), ..file }.into()),
                None => File::from_source(name, &text),
            },
            None => GoogleFileResolver::new().open_file(name),
        }
    }
}

impl Protobuf {
    pub(crate) fn new(text: &str, others: &Dependencies) -> Result<Self, BoxError> {
        let files =
            [(FILE_NAME.to_owned(), text.to_owned())].into_iter().chain(others.iter().cloned());
        let mut compiler = protox::Compiler::with_file_resolver(Files(files.collect()));
        // Only this form says which line is wrong.
        compiler
            .include_imports(true)
            .open_file(FILE_NAME)
            .map_err(|cause| format!("{cause:?}"))?;
        let file =
            compiler.descriptor_pool().get_file_by_name(FILE_NAME).ok_or("it has no file")?;
        Ok(Self { file, counts_maps: descriptor_in(text).is_some() })
    }

    /// Python's client can read only this form, from a registry that does not convert it.
    pub(crate) fn to_base64(&self) -> String {
        fn put_maps_last(types: &mut [DescriptorProto]) {
            types.sort_by_key(|it| it.options.as_ref().is_some_and(|options| options.map_entry()));
            types.iter_mut().for_each(|it| put_maps_last(&mut it.nested_type));
        }
        // Then both ways of counting agree. The copy lacks custom options, so it serves only if it differs.
        let mut sorted = self.file.file_descriptor_proto().clone();
        put_maps_last(&mut sorted.message_type);
        let is_same = sorted == *self.file.file_descriptor_proto();
        BASE64_STANDARD.encode(if is_same {
            self.file.encode_to_vec()
        } else {
            sorted.encode_to_vec()
        })
    }

    /// The type with this name, with or without its package; or else the first.
    pub(crate) fn message(&self, name: Option<&str>) -> Result<MessageDescriptor> {
        let named = |name: &str| self.file.parent_pool().get_message_by_name(name);
        let found = match name {
            Some(name) => {
                named(name).or_else(|| named(&format!("{}.{name}", self.file.package_name())))
            }
            None => self.file.messages().next(),
        };
        let missing = || {
            SchemaError::Incompatible
                .because(format_args!("it has no message {}", name.unwrap_or("type")))
        };
        found.filter(|found| found.parent_file() == self.file).ok_or_else(missing)
    }

    fn children(
        &self,
        parent: Option<&MessageDescriptor>,
        counts_maps: bool,
    ) -> Vec<MessageDescriptor> {
        match parent {
            Some(parent) => {
                parent.child_messages().filter(|it| counts_maps || !it.is_map_entry()).collect()
            }
            None => self.file.messages().collect(),
        }
    }

    pub(crate) fn indexes_of(&self, message: &MessageDescriptor) -> Vec<usize> {
        let parent = message.parent_message();
        let mut indexes = parent.as_ref().map_or(Vec::new(), |parent| self.indexes_of(parent));
        indexes.extend(
            self.children(parent.as_ref(), self.counts_maps).iter().position(|it| it == message),
        );
        indexes
    }

    pub(crate) fn at(&self, indexes: &[usize]) -> Result<MessageDescriptor> {
        let follow = |counts_maps| {
            let step = |parent: Option<MessageDescriptor>, &index: &usize| {
                Some(Some(self.children(parent.as_ref(), counts_maps).get(index)?.clone()))
            };
            indexes.iter().try_fold(None, step).flatten().filter(|found| !found.is_map_entry())
        };
        let missing =
            || misfit(format_args!("its schema has no message at the indexes {indexes:?}"));
        follow(self.counts_maps).or_else(|| follow(!self.counts_maps)).ok_or_else(missing)
    }
}

/// Protobuf's own JSON, with the fields' names as they are declared, defaults shown, and 64-bit numbers as numbers.
pub(crate) fn to_json(message: MessageDescriptor, body: &[u8]) -> Result<Vec<u8>> {
    const PLAIN: SerializeOptions = SerializeOptions::new()
        .use_proto_field_name(true)
        .skip_default_fields(false)
        .stringify_64_bit_integers(false);
    let (value, mut json) = (DynamicMessage::decode(message, body).map_err(misfit)?, Vec::new());
    value
        .serialize_with_options(&mut serde_json::Serializer::new(&mut json), &PLAIN)
        .map_err(misfit)?;
    Ok(json)
}

pub(crate) fn write_json(
    message: MessageDescriptor,
    json: &[u8],
    into: &mut Vec<u8>,
) -> Result<()> {
    let mut reader = serde_json::Deserializer::from_slice(json);
    let value = DynamicMessage::deserialize(message, &mut reader)
        .and_then(|value| reader.end().map(|()| value));
    let value = value.map_err(misfit)?;
    check_required(&value)?;
    value.encode(into).map_err(misfit)
}

/// Other clients refuse a proto2 message that lacks one.
fn check_required(message: &DynamicMessage) -> Result<()> {
    fn within(value: &Value) -> Result<()> {
        match value {
            Value::Message(message) => check_required(message),
            Value::List(items) => items.iter().try_for_each(within),
            Value::Map(entries) => entries.values().try_for_each(within),
            _ => Ok(()),
        }
    }
    let kind = message.descriptor();
    match kind
        .fields()
        .find(|it| it.cardinality() == Cardinality::Required && !message.has_field(it))
    {
        Some(field) => {
            Err(misfit(format_args!("the required field {} is missing", field.full_name())))
        }
        None => message.fields().try_for_each(|(_, value)| within(value)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_required_field_is_required_at_any_depth() {
        let text = "syntax = 'proto2'; message A { repeated B all = 1; } message B { required int32 n = 1; }";
        let message = Protobuf::new(text, &Vec::new()).unwrap().message(None).unwrap();
        let write = |json: &str| write_json(message.clone(), json.as_bytes(), &mut Vec::new());
        write(r#"{"all":[{"n":0}]}"#).unwrap();
        assert!(
            write(r#"{"all":[{"n":0},{}]}"#).unwrap_err().to_string().contains("B.n is missing")
        );
    }
}
