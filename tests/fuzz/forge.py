"""Checkpoint files built without cloudbundle's writers, so that any part of them can be wrong.

Every number, byte string and list passes through a Forge before it is stored and before any
checksum is taken. The plain Forge changes nothing; `targets.Liar` changes a few.
"""

import json
import struct

import cramjam
import numpy as np
from crc32c import crc32c

MAGIC = bytes.fromhex("57fb808b247547db")
FLOAT32, UINT8, STRING, VARIANT = 1, 4, 7, 21
NUMBERS = {
    "float32": 1,
    "float64": 2,
    "int32": 3,
    "uint8": 4,
    "int16": 5,
    "complex64": 8,
    "int64": 9,
    "bool": 10,
    "float16": 19,
    "uint64": 23,
    "object": 7,
}
CODES = {"float32": "F32", "uint8": "U8", "int64": "I64", "float16": "F16", "bool": "BOOL"}


def masked(crc):
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def varint(value):
    value %= 2**64
    out = b""
    while value > 127:
        out, value = out + bytes([value & 127 | 128]), value >> 7
    return out + bytes([value])


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value) if value else b""
    return varint(number << 3 | 2) + varint(len(value)) + value


def ordered(value):
    """A signed number in TensorFlow's order-preserving code."""
    size = 1
    while not -(1 << 7 * size - 1) <= value < 1 << 7 * size - 1:
        size += 1
    bits = "1" * size if value >= 0 else "0" * size
    return int(bits + format(value % (1 << 7 * size), f"0{7 * size}b"), 2).to_bytes(size, "big")


def slice_key(name, extents):
    escaped = b"".join({0: b"\0\xff", 255: b"\xff\0"}.get(c, bytes([c])) for c in name)
    rank = bytes([1, len(extents)]) if extents else b"\0"
    return b"\0" + escaped + b"\0\x01" + rank + b"".join(ordered(n) for e in extents for n in e)


def cut(array, extents):
    return array[(*(slice(a, None if n < 0 else a + n) for a, n in extents), ...)]


class Forge:
    def __init__(self, *, snappy=False, rows_per_block=1000, order="<", chunk_size=0):
        self.snappy = snappy
        self.rows_per_block = rows_per_block
        self.order = order
        self.chunk_size = chunk_size

    def tell(self, what, value):
        return value

    def message(self, what, *fields):
        return self.tell(f"{what} bytes", b"".join(self.tell(f"{what} fields", list(fields))))

    # Tables

    def block(self, rows):
        body, restarts, previous = b"", [], b""
        for number, (key, value) in enumerate(rows):
            shared = 0
            if number % 16 == 0:
                restarts.append(len(body))
            else:
                while shared < min(len(key), len(previous)) and key[shared] == previous[shared]:
                    shared += 1
            lengths = (shared, len(key) - shared, len(value))
            body += b"".join(varint(self.tell("row length", n)) for n in lengths)
            body, previous = body + key[shared:] + value, key
        tail = [*(restarts or [0]), self.tell("restarts", len(restarts) or 1) % 2**32]
        body = self.tell("block", body + struct.pack(f"<{len(tail)}I", *tail))
        if self.snappy:
            codes = bytes(cramjam.snappy.compress_raw(body))[len(varint(len(body))) :]
            body = varint(self.tell("snappy size", len(body))) + self.tell("snappy codes", codes)
        return self.seal(body, self.tell("compression", int(self.snappy)) % 256)

    def seal(self, body, compression=0):
        body += bytes([compression])
        return body + struct.pack("<I", masked(crc32c(body)))

    def table(self, rows):
        rows, step = self.tell("rows", list(rows)), self.rows_per_block
        groups = [rows[first : first + step] for first in range(0, len(rows), step)]
        return self.table_of([(group[-1][0], self.block(group)) for group in groups])

    def table_of(self, blocks):
        """From the last key and the sealed bytes of each block."""
        file = bytearray()

        def store(block):
            handle = (len(file), len(block) - 5)
            file.extend(block)
            return b"".join(varint(self.tell("handle", n)) for n in handle)

        directory = [(self.tell("limit", key), store(block)) for key, block in blocks]
        footer = store(self.block([])) + store(self.block(self.tell("directory", directory)))
        return bytes(file) + footer.ljust(40, b"\0") + MAGIC

    # Messages

    def shape(self, dims):
        sizes = [self.tell("dimension", n) for n in self.tell("dimensions", list(dims))]
        return self.message("shape", *(field(2, field(1, n)) for n in sizes))

    def extents(self, extents):
        parts = []
        for start, length in extents:
            given = b"" if length < 0 else b"\x10" + varint(length)
            parts.append(field(1, field(1, start) + given))
        return self.message("extents", *parts)

    def slices(self, slices):
        return [
            [tuple(self.tell("extent", n) for n in extent) for extent in extents]
            for extents in self.tell("slices", list(slices))
        ]

    def version(self):
        return field(1, self.tell("version", 1)) + field(2, self.tell("version", 0))

    def header(self, shards=1):
        return self.message(
            "header",
            field(1, self.tell("shard count", shards)),
            field(2, self.tell("byte order", int(self.order == ">"))),
            field(3, self.version()),
        )

    def entry(self, dtype, shape, shard=0, offset=0, size=0, crc=0, slices=(), extra=b""):
        return self.message(
            "entry",
            field(1, self.tell("dtype", dtype)),
            field(2, self.shape(shape)),
            field(3, self.tell("shard", shard)),
            field(4, self.tell("offset", offset)),
            field(5, self.tell("size", size)),
            b"" if slices else struct.pack("<BI", 0x35, masked(crc)),
            *(field(7, self.extents(extents)) for extents in slices),
            extra,
        )

    def chunks(self, data, size, version=1):
        crcs = [crc32c(data[at : at + size]) for at in range(0, len(data), size)]
        message = self.message(
            "chunks",
            field(1, self.tell("chunk version", version)),
            field(2, self.tell("chunk size", size)),
            field(3, struct.pack(f"<{len(crcs)}I", *crcs)),
        )
        return field(1000, message)

    def listed(self, array):
        """The value field of a TensorProto."""
        flat, name = array.ravel(), array.dtype.name
        if name == "object":
            return b"".join(field(8, item) for item in self.tell("values", flat.tolist()))
        if number := {"float32": 5, "float64": 6, "complex64": 9}.get(name):
            return field(number, self.tell("packed", flat.tobytes()))
        numbers = self.tell("values", (flat.view("u2") if name == "float16" else flat).tolist())
        packed = self.tell("packed", b"".join(varint(int(n)) for n in numbers))
        return field({"int64": 10, "bool": 11, "float16": 13, "uint64": 17}.get(name, 7), packed)

    def tensor(self, dtype, shape, values):
        typed = field(1, self.tell("inner dtype", dtype))
        return self.message("tensor", typed, field(2, self.shape(shape)), values)

    def variant(self, tensors, name=b"kind", metadata=b"meta"):
        inner = [field(3, tensor) for tensor in tensors]
        return self.message("variant", field(1, name), field(2, metadata), *inner)

    # Stored values, each as its bytes and the entry's CRC

    def strings(self, items):
        lengths = [self.tell("string length", len(i)) % 2**64 for i in self.tell("values", items)]
        summed = b"".join(struct.pack(self.order + "IQ"[n >= 2**32], n) for n in lengths)
        rest = struct.pack(self.order + "I", masked(crc32c(summed)))
        rest += self.tell("contents", b"".join(items))
        prefix = self.tell("lengths", b"".join(map(varint, lengths)))
        return prefix + rest, crc32c(summed + rest)

    def variants(self, messages):
        data, crc = b"", 0
        for message in self.tell("values", list(messages)):
            length = self.tell("variant length", len(message)) % 2**64
            crc = crc32c(struct.pack("<Q", length) + message, crc)
            check = struct.pack("<I", masked(crc))
            data, crc = data + varint(length) + message + check, crc32c(check, crc)
        return data, crc

    # Whole checkpoints, each as its files by name

    def bundle(self, tensors, slices=None, shards=1, variants=()):
        """`slices` has lists of extents by name. `variants` has (name, shape, messages)."""
        rows, files = {}, [b""] * shards

        def store(key, dtype, shape, data, crc, extra=b""):
            shard = len(rows) % shards
            place = (shard, len(files[shard]), len(data))
            rows[key] = self.entry(dtype, shape, *place, crc, extra=extra)
            files[shard] += data

        def store_array(key, array):
            dtype = NUMBERS[array.dtype.name]
            if dtype == STRING:
                return store(key, dtype, array.shape, *self.strings(array.ravel().tolist()))
            data = array.astype(array.dtype.newbyteorder(self.order)).tobytes()
            extra = self.chunks(data, self.chunk_size) if self.chunk_size else b""
            return store(key, dtype, array.shape, data, crc32c(data), extra)

        for name, array in tensors.items():
            if name not in (slices or {}):
                store_array(self.tell("name", name), array)
                continue
            told = self.slices(slices[name])
            rows[name] = self.entry(NUMBERS[array.dtype.name], array.shape, slices=told)
            for extents in told:
                store_array(slice_key(name, extents), cut(array, extents))
        for name, shape, messages in variants:
            store(name, VARIANT, shape, *self.variants(messages))
        index = self.table(sorted({**rows, b"": self.header(shards)}.items()))
        named = {f"m.data-{n:05d}-of-{shards:05d}": data for n, data in enumerate(files)}
        return {"m.index": index, **named}

    def raw_bundle(self, rows, data=b"", shards=1):
        """From entries that are already encoded, by key."""
        index = self.table([(b"", self.header(shards)), *sorted(rows.items())])
        return {"m.index": index, f"m.data-00000-of-{shards:05d}": data}

    def v1_file(self, listed, stored):
        """`listed` has (name, dtype, shape, slices). `stored` has (name, extents, value field)."""
        tensors = [
            self.message(
                "listing",
                field(1, self.tell("name", name)),
                field(2, self.shape(shape)),
                field(3, self.tell("dtype", dtype)),
                *(field(4, self.extents(extents)) for extents in slices),
            )
            for name, dtype, shape, slices in self.tell("catalog", listed)
        ]
        catalog = b"".join(field(1, tensor) for tensor in tensors) + field(2, self.version())
        rows = {b"": self.message("row", field(1, catalog))}
        for name, extents, values in stored:
            parts = field(1, name), field(2, self.extents(extents)), field(3, values)
            rows[slice_key(name, extents)] = field(2, self.message("row", *parts))
        return self.table(sorted(rows.items()))

    def v1(self, tensors, slices=None, shards=1):
        listed, stored = [[] for _ in range(shards)], [[] for _ in range(shards)]
        for name, array in tensors.items():
            told = self.slices((slices or {}).get(name, [[(0, -1)] * array.ndim]))
            for shard in range(min(shards, len(told))):
                own = told[shard::shards]
                listed[shard].append((name, NUMBERS[array.dtype.name], array.shape, own))
                stored[shard] += [(name, e, self.listed(cut(array, e))) for e in own]
        names = [f"m-{n:05d}-of-{shards:05d}" for n in range(shards)] if shards > 1 else ["m"]
        return {name: self.v1_file(listed[n], stored[n]) for n, name in enumerate(names)}

    def json(self, value):
        def told(node):
            if isinstance(node, dict):
                pairs = self.tell("json pairs", list(node.items()))
                inner = (f"{json.dumps(self.tell('json key', k))}:{told(v)}" for k, v in pairs)
                text = "{" + ",".join(inner) + "}"
            elif isinstance(node, list | tuple):
                text = "[" + ",".join(map(told, self.tell("json list", list(node)))) + "]"
            else:
                text = json.dumps(self.tell(f"json {type(node).__name__}", node))
            return self.tell("json value", Json(text))

        return self.tell("json bytes", told(value).encode())

    def safetensors(self, tensors):
        header, data = {"__metadata__": {"format": "np"}}, b""
        for name, array in tensors.items():
            span = [len(data), len(data) + array.nbytes]
            code = CODES[array.dtype.name]
            header[name] = {"dtype": code, "shape": array.shape, "data_offsets": span}
            data += array.tobytes()
        text = self.json(header)
        size = struct.pack("<Q", self.tell("header size", len(text)) % 2**64)
        return size + text + self.tell("data", data)

    def graph(self, nodes):
        """Each node is (children as {name: node}, its key or None, slots as (node, name, node))."""
        encoded = []
        for children, key, slots in self.tell("nodes", list(nodes)):
            parts = [
                field(1, field(1, self.tell("child", node)) + field(2, self.tell("label", name)))
                for name, node in children.items()
            ]
            if key:
                names = field(1, b"VARIABLE_VALUE") + field(2, self.tell("label", b"full/" + key))
                parts.append(field(2, names + field(3, self.tell("key", key))))
            for variable, name, node in slots:
                ends = self.tell("slot", variable), self.tell("slot", node)
                parts.append(field(3, field(1, ends[0]) + field(2, name) + field(3, ends[1])))
            encoded.append(field(1, self.message("node", *parts)))
        return self.tell("graph bytes", b"".join(encoded))


class Json(str):
    """Text that is one whole JSON value."""


def objects(items, shape=None):
    array = np.empty(len(items), object)
    array[:] = items
    return array if shape is None else array.reshape(shape)


def write(folder, files):
    """Make these the folder's only files, and give the path of the checkpoint `m`."""
    for old in folder.iterdir():
        old.unlink()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    named = [name for name in files if name.startswith("m.safetensors")]
    return str(folder / (named[0] if named else "m"))
