"""A Forge that gets a few things wrong, as Hypothesis chooses."""

from collections import Counter

from hypothesis import strategies as st

from tests.fuzz.forge import Forge, Json

_EDGES = [sign * 2**bits + step for bits in (7, 20, 28, 31, 32, 40, 56, 62, 63)
          for sign in (1, -1) for step in (-1, 0)]  # fmt: skip
_NUMBERS = st.integers(-2, 40) | st.sampled_from(_EDGES) | st.integers(-(2**63), 2**63 - 1)
_BYTES = st.binary(max_size=4) | st.sampled_from([b"\xff" * 11, b"\x80", b"\0", b"\x0b" * 200])
_TEXT = st.text(max_size=4) | st.sampled_from(
    ["", "..", "../m", "/", "\0", "\ud800", "\udc80", "\x1b[2J", "x" * 5000, "__metadata__", "F64"]
)
_JSON = st.sampled_from(
    ["null", "true", "false", "1.0", "NaN", "1e999", "-0", '""', "[]", "{}", "[[]]", "9" * 4000,
     "9" * 5000, "[" * 5000 + "]" * 5000, '{"a":{}}', "[" + "9" * 4000 + "," + "9" * 4000 + "]"]
)  # fmt: skip


class Liar(Forge):
    def __init__(self, draw, targets, **style):
        super().__init__(**style)
        self.seen = Counter()
        self._draw = draw
        self._targets = targets

    def tell(self, what, value):
        self.seen[what] += 1
        return self._distort(value) if (what, self.seen[what]) in self._targets else value

    def _distort(self, value):
        draw = self._draw
        if isinstance(value, int):
            return draw(_NUMBERS) + (value if draw(st.booleans()) else 0)
        if isinstance(value, str):
            return draw(_JSON if isinstance(value, Json) else _TEXT)
        start = draw(st.integers(0, len(value)))
        stop = start + draw(st.sampled_from([1, 0, 2, len(value)]))
        if isinstance(value, bytes):
            return value[:start] + draw(_BYTES) + value[stop:]
        others = draw(st.lists(st.sampled_from(value), max_size=2)) if value else []
        return value[:start] + others + value[stop:]


def forged(draw, build, favoured=(), **style):
    """What `build(forge)` gives with up to three lies, and whether there are none."""
    honest = Liar(draw, (), **style)
    files = build(honest)
    count = draw(st.sampled_from([0, 1, 1, 1, 1, 1, 2, 2, 2, 3]))
    if not count:
        return files, True
    kinds = sorted(honest.seen)
    kinds += 4 * [kind for kind in kinds if any(word in kind for word in favoured)]
    chosen = [draw(st.sampled_from(kinds)) for _ in range(count)]
    targets = {(kind, draw(st.integers(1, honest.seen[kind]))) for kind in chosen}
    return build(Liar(draw, targets, **style)), False
