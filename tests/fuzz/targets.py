"""One fuzz target for each parser. It takes Hypothesis's `draw` and an empty folder.

Honest files must give their values. Others may give values or a CloudBundleError, but the ways
of reading them must agree with each other.
"""

import math
from itertools import pairwise, product

import numpy as np
from hypothesis import strategies as st

import cloudbundle as cb
from cloudbundle.format.graph import GRAPH_KEY, Graph
from cloudbundle.format.graph_edit import rewrite
from tests.fuzz import forge
from tests.fuzz.forge import Forge, field
from tests.fuzz.lies import forged

_NAMES = st.sampled_from([b"a", b"a/b", b"a/c", b"w", b"\0", b"\xff\0", b"\x1b[2J", b"n" * 130])
_SHAPES = st.sampled_from([(), (1,), (5,), (0,), (2, 3), (4, 4), (3, 0), (2, 3, 2), (3, 200)])
_STYLES = st.fixed_dictionaries(
    {"snappy": st.booleans(), "rows_per_block": st.sampled_from([1000, 1, 3])}
)


def same(a, b):
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return list(a.flat) == list(b.flat) if a.dtype == object else a.tobytes() == b.tobytes()


def attempt(function, *arguments, **options):
    """The result, or None after an error of ours, whose text must be safe on a terminal."""
    try:
        return function(*arguments, **options)
    except cb.CloudBundleError as error:
        assert str(error).replace("\n", "").isprintable(), ascii(str(error))
        return None


def exercise(path, expected=None):
    """Read it in every way. `expected` has the values of an honest checkpoint."""
    loaded = attempt(cb.load, path)
    report = attempt(cb.verify, path)
    if expected is not None:
        assert report.ok and list(loaded) == [_text(name) for name in sorted(expected)]
        assert all(same(loaded[_text(name)], array) for name, array in expected.items())
    if report and report.ok:
        assert loaded is not None, "verify passed what cannot be loaded"
    for mode in ("auto", "never"):
        reader = attempt(cb.open, path, verify=mode)
        if reader is None:
            break
        for name in attempt(list, reader) or ():
            _exercise_tensor(reader[name], (loaded or {}).get(name), expected is not None)
    return loaded


def _exercise_tensor(tensor, whole, honest):
    attempt(lambda: (repr(tensor), tensor.nbytes, tensor.slices))
    key = (*(slice(1, None, 2) for _ in tensor.shape[:2]), ...)
    part, alone = attempt(tensor.__getitem__, key), attempt(tensor.read)
    assert not honest or (part is not None and alone is not None)
    if whole is not None:
        assert whole.shape == tensor.shape
        assert alone is None or same(alone, whole)
        assert part is None or same(part, whole[key])


def _text(name):
    return name if isinstance(name, str) else name.decode("utf-8", "surrogateescape")


def _array(draw, dtypes):
    dtype, shape = draw(st.sampled_from(dtypes)), draw(_SHAPES)
    numbers = np.arange(math.prod(shape)) * 37 - draw(st.integers(0, 300))
    if dtype == "object":
        return forge.objects([bytes([n % 256]) * (n % 7) ** 3 for n in numbers.tolist()], shape)
    return numbers.astype(dtype).reshape(shape)


def _model(draw, dtypes):
    """Tensors by name, and a grid of slices for some."""
    names = draw(st.lists(_NAMES, min_size=1, max_size=3, unique=True))
    tensors, slices = {name: _array(draw, dtypes) for name in names}, {}
    for name, array in tensors.items():
        if array.size > 1 and draw(st.booleans()):
            axes = []
            for size in array.shape:
                edges = sorted({0, draw(st.integers(0, size - 1)), size})
                axes.append([(a, b - a if b - a < size else -1) for a, b in pairwise(edges)])
            slices[name] = list(product(*axes))
    return tensors, slices


def _bundle(draw, folder, dtypes, favoured):
    tensors, slices = _model(draw, dtypes)
    shards = draw(st.integers(1, 2))
    files, honest = forged(
        draw,
        lambda f: f.bundle(tensors, slices, shards),
        favoured,
        order=draw(st.sampled_from("<<>")),
        chunk_size=draw(st.sampled_from([0, 1024])),
        **draw(_STYLES),
    )
    exercise(forge.write(folder, files), tensors if honest else None)


def index(draw, folder):
    _bundle(draw, folder, list(forge.NUMBERS), ())


def strings(draw, folder):
    _bundle(draw, folder, ["object"], ("string", "contents", "lengths", "values", "dimension"))


def v1(draw, folder):
    tensors, slices = _model(draw, list(forge.NUMBERS))
    shards = draw(st.integers(1, 2))
    files, honest = forged(draw, lambda f: f.v1(tensors, slices, shards), **draw(_STYLES))
    exercise(forge.write(folder, files), tensors if honest else None)


def variants(draw, folder):
    arrays = [_array(draw, list(forge.NUMBERS)) for _ in range(draw(st.integers(1, 2)))]
    raw, depth, count = draw(st.booleans()), draw(st.integers(0, 3)), draw(st.integers(1, 2))

    def values(f, array):
        if not raw:
            return f.listed(array)
        if array.dtype != object:
            return field(4, f.tell("packed", array.tobytes()))
        lengths = b"".join(forge.varint(f.tell("string length", len(s))) for s in array.flat)
        return field(4, lengths + b"".join(array.flat))

    def build(f):
        inner = [f.tensor(forge.NUMBERS[a.dtype.name], a.shape, values(f, a)) for a in arrays]
        message = f.variant(inner)
        for _ in range(depth):
            message = f.variant([f.tensor(forge.VARIANT, (), field(15, message))])
        return f.bundle({}, variants=[(b"v", (count,), [message] * count)])

    favoured = ("variant", "tensor", "inner", "dimension", "packed", "values", "string")
    files, honest = forged(draw, build, favoured)
    loaded = exercise(forge.write(folder, files))
    pending = list((loaded or {}).values())
    while pending:
        for item in pending.pop().ravel()[:3]:
            if isinstance(item, cb.Variant):
                assert item.type_name in repr(item) or not honest
                pending += attempt(getattr, item, "tensors") or ()
    if honest:
        found = loaded["v"][-1].tensors
        for _ in range(depth):
            found = found[0][()].tensors
        assert len(found) == len(arrays) and all(map(same, found, arrays))


def safetensors(draw, folder):
    model, _ = _model(draw, list(forge.CODES))
    tensors = {name.decode("latin-1"): array for name, array in model.items()}
    homes = {name: f"part{n % 2}.safetensors" for n, name in enumerate(tensors)}
    sharded = draw(st.booleans())

    def build(f):
        if not sharded:
            return {"m.safetensors": f.safetensors(tensors)}
        files = {"m.safetensors.index.json": f.json({"metadata": {}, "weight_map": homes})}
        for home in sorted(set(homes.values())):
            files[home] = f.safetensors({n: a for n, a in tensors.items() if homes[n] == home})
        return files

    files, honest = forged(draw, build)
    exercise(forge.write(folder, files), tensors if honest else None)


_STATE_WORDS = st.sampled_from(
    ['"m"', "'m'", '"', "[", "]", ",", ":", "{", "}", "<", "#", "\n", "\\", "1e999", "-", "nan",
     "0x", "9" * 5000, '"\\777"', '"\\U99999999"', '"\\ud800"', '"\\N{x}"', '"\\xff"', "[a.b]",
     "\ufeff", "\x1b", "all_model_checkpoint_timestamps:", "model_checkpoint_path:"]
)  # fmt: skip
_PATH_PARTS = st.sampled_from(
    ["m", "/", "\\\\", ".", "C:", "*", "-?????-of-00002", "-00000-of-99999", ".index", "\\000",
     "\\033", "\\303\\251", "x" * 300, "checkpoint", ".safetensors", " ", "~"]
)  # fmt: skip
_SPEC_WORDS = st.sampled_from([*"0246 ,:-", "", "-1", "9" * 19, "9" * 5000, "\u0663", "\n", "\x1b"])
_WEIGHTS = np.arange(24, dtype="f4").reshape(6, 4)
_WEIGHTS_FILES = Forge().bundle({b"w": _WEIGHTS}, {b"w": [[(0, 2), (0, -1)], [(2, 4), (0, -1)]]})


def state(draw, folder):
    """The two kinds of text: state files and shape_and_slice strings."""

    def garbled(words, others):
        for _ in range(draw(st.integers(0, 2))):
            at = draw(st.integers(0, len(words)))
            words = [*words[:at], draw(others), *words[at + draw(st.integers(0, 1)) :]]
        return "".join(words)

    # The leading dot keeps every path within the folder.
    lines = ["model_checkpoint_path:", f'"./{garbled(["m"], _PATH_PARTS)}"', "\n"]
    lines += ["all_model_checkpoint_paths:", '"m"', "\n", "last_preserved_timestamp:", "1.5"]
    text = garbled(lines, _STATE_WORDS)
    path = forge.write(folder, {**_WEIGHTS_FILES, "checkpoint": text.encode()})
    loaded = attempt(cb.load, folder)
    assert loaded or text != "".join(lines) or lines[1] != '"./m"'
    assert loaded is None or same(loaded["w"], _WEIGHTS)

    spec = garbled(list("6 4 1,3:-"), _SPEC_WORDS)
    found = attempt(cb.restore_tensors, path, ["w"], [spec])
    assert found or spec != "6 4 1,3:-"
    if found and spec:
        pieces = [p.strip(",") for p in spec.split(" ")[-1].split(":") if p]
        extents = [(0, -1) if p == "-" else [int(n) for n in p.split(",") if n] for p in pieces]
        assert same(found[0], forge.cut(_WEIGHTS, extents))


_LABELS = st.sampled_from(
    [b"a", b"b", b"a.Sb", b"", b"iter", b"decay", b"_trainable_variables", b"\x1b", b"x" * 600]
)
_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


def graph(draw, folder):
    """Edges lead anywhere, so cycles, shared objects and unreachable ones are all common."""
    count = draw(st.integers(1, 7))
    node = st.integers(0, count - 1)
    children = [draw(st.dictionaries(_LABELS, node, max_size=3)) for _ in range(count)]
    paths = {0: ""}
    for parent, edges in enumerate(children):
        for label, child in edges.items():
            paths.setdefault(child, f"{paths.get(parent, '')}/{label.decode()}".lstrip("/"))
    keys = {n: paths.get(n, f"lost{n}") + _VALUE for n in draw(st.sets(node))}
    slots = draw(st.dictionaries(node, st.lists(st.tuples(node, _LABELS, node), max_size=2)))
    nodes = [(children[n], keys.get(n, "").encode(), slots.get(n, ())) for n in range(count)]
    data, honest = forged(draw, lambda f: f.graph(nodes))
    stored = sorted({key + draw(st.sampled_from(["", "", "-keys"])) for key in keys.values()})
    tensors = {name.encode(): _WEIGHTS for name in stored}
    forge.write(folder, Forge().bundle({**tensors, GRAPH_KEY.encode(): forge.objects([data], ())}))

    parsed = attempt(Graph, data, stored)
    assert parsed or not honest
    if not parsed:
        return
    assert parsed.readable_names().keys() | parsed.optimizer_state() <= set(stored)
    drawn = [name for row in parsed.tree() for name in row.tensors]
    assert len(drawn) == len(set(drawn))
    names = {}
    for name in stored:
        new = draw(st.sampled_from([name, name, None, "b/" + name, name.replace("a", "b", 1)]))
        if new is not None and new not in names.values():
            names[name] = new
    without = parsed.idle_optimizers() if draw(st.booleans()) else ()
    if (rewritten := attempt(rewrite, parsed, names, without)) is not None:
        list(Graph(rewritten, names.values()).tree())


TARGETS = {f.__name__: f for f in (index, v1, strings, variants, safetensors, state, graph)}
