"""Read a protobuf file that is one long list, an entry at a time.

Parsing it whole would need twice the file's size in memory, and fails past 2 GiB.
"""

from collections.abc import Iterator, Mapping
from typing import IO, Any

from google.protobuf import descriptor_pb2, message_factory, proto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from visgraft.weights.formats.stored import damaged

_Field = descriptor_pb2.FieldDescriptorProto


def message_class(schema: Mapping[str, Mapping[int, str]]) -> Any:
    """The class of the first message of `schema`, which gives each message's fields as {number: "type name"}.

    A type is "bytes", "int64s" (repeated) or the name of another message.
    """
    file = descriptor_pb2.FileDescriptorProto(name="weights.proto")
    for message_name, fields in schema.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in fields.items():
            kind, name = declaration.split()
            entry = message.field.add(name=name, number=number, label=_Field.LABEL_OPTIONAL)
            if kind == "int64s":
                entry.type, entry.label = _Field.TYPE_INT64, _Field.LABEL_REPEATED
            elif kind == "bytes":
                entry.type = _Field.TYPE_BYTES
            else:
                entry.type, entry.type_name = _Field.TYPE_MESSAGE, kind
    pool = DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(next(iter(schema))))


def read_entries(file: IO[bytes], end: int, tag: bytes, entry_class: Any) -> Iterator[Any]:
    """Yield the messages of the first `end` bytes of `file`, each of which follows `tag`."""
    while (start := file.tell()) < end:
        if file.read(len(tag)) != tag or file.tell() >= end:
            raise damaged(f"no entry starts at byte {start}")
        try:
            # Not bound to a name, so that the caller alone decides how long a large entry stays in memory.
            yield proto.parse_length_prefixed(entry_class, file)  # type: ignore[arg-type]
        except (DecodeError, ValueError, MemoryError, OverflowError) as error:
            raise damaged(f"the entry at byte {start} does not parse") from error
