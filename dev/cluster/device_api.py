"""Encodes and decodes the messages of the kubelet's device plugin API, v1beta1, that `device_plugin` uses."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

VERSION = "v1beta1"
_Field = descriptor_pb2.FieldDescriptorProto
# Fields are numbered from 1. One is text unless it names a message; * repeats it. A map is a list of pairs on the wire.
_MESSAGES = {
    "Empty": (),
    "RegisterRequest": ("version", "endpoint", "resource_name"),
    "Device": ("id", "health"),
    "ListAndWatchResponse": ("*devices Device",),
    "ContainerAllocateRequest": ("*ids",),
    "AllocateRequest": ("*containers ContainerAllocateRequest",),
    "Variable": ("name", "value"),
    "Mount": ("container_path", "host_path"),
    "DeviceSpec": ("container_path", "host_path", "permissions"),
    "ContainerAllocateResponse": ("*envs Variable", "*mounts Mount", "*devices DeviceSpec"),
    "AllocateResponse": ("*containers ContainerAllocateResponse",),
}


def _define() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="api.proto", package=VERSION, syntax="proto3")
    for message, fields in _MESSAGES.items():
        described = file.message_type.add(name=message)
        for number, field in enumerate(fields, 1):
            name, _, kind = field.lstrip("*").partition(" ")
            described.field.add(
                name=name,
                number=number,
                label=_Field.LABEL_REPEATED if field.startswith("*") else _Field.LABEL_OPTIONAL,
                type=_Field.TYPE_MESSAGE if kind else _Field.TYPE_STRING,
                type_name=f".{VERSION}.{kind}" if kind else None,
            )
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_CLASSES = _define()


def encode(message: str, **fields: object) -> bytes:
    return bytes(_CLASSES[f"{VERSION}.{message}"](**fields).SerializeToString())


def decode(message: str, data: bytes) -> Any:
    return _CLASSES[f"{VERSION}.{message}"].FromString(data)
