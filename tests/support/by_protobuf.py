"""What protobuf itself reads in a tf.Example or a tf.SequenceExample."""

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

KINDS = {"bytes_list": b"", "float_list": np.nan, "int64_list": 0}  # with their padding


def sequence_example_class():
    """TensorFlow's definition, without the seconds that importing it takes.

    Maps are spelt out as lists of entries, since protobuf's runtimes differ on an entry with an unknown field.
    """

    def message(name, *fields, more=""):
        numbered = (f"field {{ number: {number} {text} }}" for number, text in enumerate(fields, 1))
        return f'{{ name: "{name}" {" ".join(numbered)} {more} }}'

    def of_map(name, value):
        entry = message("Entry", 'name: "key" type: TYPE_BYTES', f'name: "value" type_name: "{value}"')
        return message(name, 'name: "items" type_name: "Entry" label: LABEL_REPEATED', more=f"nested_type {entry}")

    values = 'name: "value" label: LABEL_REPEATED'
    kinds = (f'name: "{kind}" type_name: "{kind.title()}" oneof_index: 0' for kind in KINDS)
    messages = [
        *(message(kind.title(), f"{values} type: TYPE_{kind[:-5].upper()}") for kind in KINDS),
        message("Feature", *kinds, more='oneof_decl { name: "kind" }'),
        message("FeatureList", f'{values} type_name: "Feature"'),
        of_map("Features", "Feature"),
        of_map("FeatureLists", "FeatureList"),
        message("Record", 'name: "context" type_name: "Features"', 'name: "lists" type_name: "FeatureLists"'),
    ]
    text = 'name: "record.proto" syntax: "proto3" ' + " ".join(f"message_type {each}" for each in messages)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(text, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Record"))


Record = sequence_example_class()


def by_protobuf(serialized):
    def values(feature):
        return list(getattr(feature, kind).value) if (kind := feature.WhichOneof("kind")) else []

    record = Record.FromString(serialized)
    found = {entry.key: values(entry.value) for entry in record.context.items}
    found |= {entry.key: [values(step) for step in entry.value.value] for entry in record.lists.items}
    return {key.decode(errors="backslashreplace"): value for key, value in found.items()}
