"""Confluent's client, as another team's program would use it.

Arguments: REGISTRY BROKERS TOPIC SCHEMA COUNT [ORDER]. It prints the topic's first
COUNT orders as SCHEMA has them, and then writes ORDER with that, keyed by its ID.
"""

import importlib
import json
import sys
import tempfile
from pathlib import Path

import google.type
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    avro,
    json_schema,
    protobuf,
)
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import json_format
from grpc_tools import protoc

url, brokers, topic, file, count, *orders = sys.argv[1:]
registry, path = SchemaRegistryClient({"url": url}), Path(file)
by_topic = {"subject.name.strategy.type": "TOPIC"}
of_value = SerializationContext(topic, MessageField.VALUE)
of_key = SerializationContext(topic, MessageField.KEY)


def with_item(kind, name):
    item = path.with_stem("item")
    schema = Schema(item.read_text(), kind)
    registry.register_schema(item.name, schema)
    version = registry.lookup_schema(item.name, schema).version
    return Schema(path.read_text(), kind, [SchemaReference(name, item.name, version)])


def protobuf_codec():
    with tempfile.TemporaryDirectory() as out:
        includes = [f"-I{path.parent}", f"-I{Path(google.type.__path__[0]).parents[1]}"]
        files = [path.name, "item.proto"]
        assert protoc.main(["protoc", *includes, f"--python_out={out}", *files]) == 0
        sys.path.insert(0, out)
        order = importlib.import_module(f"{path.stem}_pb2").Till.Order
    write = protobuf.ProtobufSerializer(order, registry, by_topic)
    read = protobuf.ProtobufDeserializer(order, by_topic, registry)

    def decode(payload, context):
        value = json_format.MessageToDict(read(payload, context))
        return value | {"id": int(value["id"])}

    return lambda value, context: write(order(**value), context), decode


if path.suffix == ".avsc":
    schema = with_item("AVRO", "shop.Item")
    encode = avro.AvroSerializer(registry, schema, conf=by_topic)
    decode = avro.AvroDeserializer(registry, schema, conf=by_topic)
elif path.suffix == ".json":
    schema = with_item("JSON", "item.json")
    encode = json_schema.JSONSerializer(schema, registry, conf=by_topic)
    decode = json_schema.JSONDeserializer(schema, None, registry, conf=by_topic)
else:
    encode, decode = protobuf_codec()

consumer = Consumer({"bootstrap.servers": brokers, "group.id": topic})
consumer.assign([TopicPartition(topic, 0, 0)])
decode_key = avro.AvroDeserializer(registry, conf=by_topic)
for _ in range(int(count)):
    message = consumer.poll(60)
    value = decode(message.value(), of_value)
    assert decode_key(message.key(), of_key) == value["id"]
    print(json.dumps(value))

producer = Producer({"bootstrap.servers": brokers})
encode_key = avro.AvroSerializer(registry, '"long"', conf=by_topic)
for order in map(json.loads, orders):
    producer.produce(topic, encode(order, of_value), encode_key(order["id"], of_key))
assert producer.flush(60) == 0
