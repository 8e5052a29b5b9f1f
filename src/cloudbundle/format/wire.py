"""The message classes of protos/wire.proto. Their types are in wire.pyi.

They come from a descriptor set in a private pool, as generated code would tie us to one
protobuf release.
"""

from pathlib import Path

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_pool = descriptor_pool.DescriptorPool()
_compiled = Path(__file__).with_suffix(".binpb").read_bytes()
(_file,) = descriptor_pb2.FileDescriptorSet.FromString(_compiled).file
DESCRIPTOR = _pool.AddSerializedFile(_file.SerializeToString())

globals().update(
    (name, message_factory.GetMessageClass(descriptor))
    for name, descriptor in DESCRIPTOR.message_types_by_name.items()
)
