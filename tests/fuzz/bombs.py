"""Small files that claim, or would cost, a great deal. Each gives its files by name.

Run as a module, this puts each through the public functions under a memory cap, and prints how
every call ended.
"""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
from crc32c import crc32c

import cloudbundle as cb
from tests.fuzz import forge
from tests.fuzz.forge import FLOAT32, STRING, UINT8, VARIANT, Forge, field, slice_key, varint

MEMORY_CAP = 1 << 30
CPU_CAP = 30  # seconds for a call that takes a fraction of one, or else hours
MIB = 1 << 20
F = Forge()
BOMBS = {}


def bomb(outcome):
    """`outcome` is the name of the error that `load` must raise, or "ok"."""

    def register(build):
        BOMBS[build.__name__] = build, outcome
        return build

    return register


def _one(dtype, shape, size, data=b"\0" * 16, **more):
    return F.raw_bundle({b"w": F.entry(dtype, shape, size=size, **more)}, data)


@bomb("TruncatedError")
def petabyte_tensor():
    return _one(FLOAT32, (2**24, 2**24), 2**50)


@bomb("TruncatedError")
def column_of_many_short_ranges():
    return _one(UINT8, (2**23 - 1, 2**20), (2**23 - 1) * 2**20)


@bomb("TruncatedError")
def billions_of_strings():
    return _one(STRING, (2**32,), 2**32 + 4)


@bomb("TruncatedError")
def billions_of_variants():
    return _one(VARIANT, (2**32,), 2**35)


@bomb("TruncatedError")
def terabyte_chunks():
    chunks = field(1, 1) + field(2, 2**40) + field(3, bytes(4 << 14))
    return _one(UINT8, (2**14, 2**40), 2**54, extra=field(1000, chunks))


@bomb("TruncatedError")
def negative_size_that_cancels_a_huge_one():
    whole = [(0, 4)]
    rows = {
        b"a": F.entry(UINT8, (4,), size=-(2**50), slices=[whole]),
        slice_key(b"a", whole): F.entry(UINT8, (4,), size=4, crc=crc32c(bytes(4))),
        b"w": F.entry(UINT8, (2**50,), size=2**50),
    }
    return F.raw_bundle(rows, bytes(4))


@bomb("CorruptError")
def too_many_elements():
    return _one(UINT8, (2**28, 2**28 + 1), 2**56 + 2**28)


@bomb("UnsupportedError")
def too_many_axes():
    return _one(UINT8, (1,) * 65, 1)


@bomb("UnsupportedError")
def slice_with_too_many_axes():
    rows = {
        b"w": F.entry(UINT8, (1,), slices=[[(0, 1)] * 300]),
        slice_key(b"w", [(0, 1)]): F.entry(UINT8, (1,), size=1),
    }
    return F.raw_bundle(rows, b"\0")


@bomb("UnsupportedError")
def tensors_that_share_their_bytes():
    entry = F.entry(UINT8, (MIB,), size=MIB, crc=crc32c(bytes(MIB)))
    return F.raw_bundle({b"w%d" % n: entry for n in range(2000)}, bytes(MIB))


@bomb("UnsupportedError")
def strings_that_share_their_bytes():
    data, crc = F.strings([bytes(MIB)])
    entry = F.entry(STRING, (1,), size=len(data), crc=crc)
    return F.raw_bundle({b"w%d" % n: entry for n in range(2000)}, data)


@bomb("UnsupportedError")
def slices_that_share_their_bytes():
    slices = [[(n, 1), (0, -1)] for n in range(2000)]
    entry = F.entry(UINT8, (1, MIB), size=MIB, crc=crc32c(bytes(MIB)))
    rows = {slice_key(b"w", extents): entry for extents in slices}
    return F.raw_bundle({**rows, b"w": F.entry(UINT8, (2000, MIB), slices=slices)}, bytes(MIB))


@bomb("CorruptError")
def long_name_with_many_slices():
    name, slices = b"w" * 200_000, [[(n, 1)] for n in range(8000)]
    rows = {
        name: F.entry(UINT8, (8000,), slices=slices),
        slice_key(name, slices[0]): F.entry(UINT8, (1,), size=1),
    }
    return F.raw_bundle(rows, b"\0")


@bomb("CorruptError")
def keys_that_grow_quadratically():
    first = varint(0) + varint(100_000) + varint(0) + b"k" * 100_000
    rest = b"".join(varint(100_000 + n) + b"\x01\x00k" for n in range(20_000))
    return {"m.index": F.table_of([(b"l", F.seal(first + rest + bytes(4)))])}


@bomb("CorruptError")
def snappy_block_of_gigabytes():
    return {"m.index": F.table_of([(b"z", F.seal(varint(2**32 - 1) + b"\0a", compression=1))])}


@bomb("ok")
def billions_of_data_files():
    entry = F.entry(UINT8, (1,), size=1, crc=crc32c(b"\0"))
    return F.raw_bundle({b"w": entry}, b"\0", shards=2**31 - 1)


@bomb("NotFoundError")
def thousands_of_missing_data_files():
    rows = {b"w%d" % n: F.entry(UINT8, (1,), shard=n, size=1) for n in range(2000)}
    return F.raw_bundle(rows, b"\0", shards=2000)


@bomb("ok")
def empty_tensor_with_a_huge_axis():
    return _one(FLOAT32, (2**56, 0), 0)


@bomb("ok")
def deeply_nested_variant():
    message = F.variant([])
    for _ in range(3000):
        message = F.variant([F.tensor(VARIANT, (), field(15, message))])
    return F.bundle({}, variants=[(b"w", (), [message])])


@bomb("CorruptError")
def deeply_nested_groups():
    return F.raw_bundle({b"w": b"\x7b" * 50_000 + b"\x7c" * 50_000})


@bomb("CorruptError")
def v1_petabyte_tensor():
    whole = [(0, -1)]
    listed = [(b"w", FLOAT32, (2**48,), [whole])]
    return {"m": F.v1_file(listed, [(b"w", whole, field(5, bytes(4)))])}


@bomb("MismatchError")
def v1_petabyte_tensor_with_one_small_slice():
    first = [(0, 1)]
    listed = [(b"w", FLOAT32, (2**48,), [first])]
    return {"m": F.v1_file(listed, [(b"w", first, field(5, bytes(4)))])}


@bomb("CorruptError")
def v1_long_name_with_many_slices():
    listed = [(b"w" * 200_000, UINT8, (8000,), [[(n, 1)] for n in range(8000)])]
    return {"m": F.v1_file(listed, [(b"z", [(0, 1)], field(7, b"\0"))])}


@bomb("NotFoundError")
def v1_first_of_many_shards():
    return {"m-00000-of-99999": F.v1({b"w": np.zeros(1, "f4")})["m"]}


@bomb("CorruptError")
def safetensors_header_of_exabytes():
    return {"m.safetensors": (2**62).to_bytes(8, "little") + b"{}"}


@bomb("TruncatedError")
def safetensors_petabyte_tensor():
    text = F.json({"w": {"dtype": "U8", "shape": [2**50], "data_offsets": [0, 2**50]}})
    return {"m.safetensors": len(text).to_bytes(8, "little") + text}


@bomb("CorruptError")
def safetensors_deeply_nested_json():
    return {"m.safetensors.index.json": b'{"weight_map":' + b"[" * 200_000}


@bomb("CorruptError")
def state_file_past_its_limit():
    return {"checkpoint": b'model_checkpoint_path: "m"\n'.ljust(16 * MIB, b"#")}


def _each_tensor(path, action, **options):
    reader = cb.open(path, **options)
    for name in list(reader)[:3]:
        action(reader[name])


def _column(tensor):
    return tensor[..., 0] if tensor.ndim and tensor.shape[-1] else None


CALLS = {
    "load": cb.load,
    "load unchecked": lambda path: cb.load(path, verify="never"),
    "list": lambda path: [(t.shape, t.nbytes) for t in cb.open(path).values()],
    "index all": lambda path: _each_tensor(path, lambda tensor: tensor[...]),
    "column": lambda path: _each_tensor(path, _column),
    "checked column": lambda path: _each_tensor(path, _column, verify="always"),
    "verify": cb.verify,
    "copy": lambda path: cb.copy(path, os.path.dirname(path) + "-copy/m", overwrite=True),
    "delete": cb.delete,
}


def _outcome(call, path):
    signal.setitimer(signal.ITIMER_PROF, CPU_CAP)
    try:
        call(path)
    except cb.CloudBundleError as error:
        return type(error).__name__
    except (Exception, KeyboardInterrupt) as error:
        return f"escaped: {error!r:.200}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return "ok"


def main(root):
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    for name, (build, _) in BOMBS.items():
        files, outcomes = build(), {}
        path = forge.write(Path(root), files)
        for label, call in CALLS.items():
            outcomes[label] = _outcome(
                call, os.path.dirname(path) if "checkpoint" in files else path
            )
        print(json.dumps([name, outcomes]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
