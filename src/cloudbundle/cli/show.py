"""`cloudbundle show`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import click
import numpy as np

from cloudbundle import api
from cloudbundle.cli.common import budget_flag, progress_bar, storage_flag
from cloudbundle.dtypes import Array, Shape
from cloudbundle.progress import Meter
from cloudbundle.region import blocks_of
from cloudbundle.sizes import format_size

_IN_FULL = 1000
_EDGE = 3


@click.command("show")
@click.argument("path")
@click.argument("name")
@budget_flag
@storage_flag
def command(path: str, name: str, memory_budget: int, storage_options: dict[str, Any]) -> None:
    """Print the values of one tensor, and statistics of them.

    \b
    Example:
      cloudbundle show s3://bucket/run/ckpt-900 model/wte
    """
    tensor = api.open(path, storage_options=storage_options)[name]
    preview, statistics = _Preview(tensor.shape), _Statistics()
    with progress_bar("read") as progress:
        meter = Meter(progress, tensor.nbytes)
        for block in tensor._blocks(memory_budget):  # streamed, as it may be larger than memory
            flat = block.reshape(-1)
            flat = flat[flat.dtype.names[0]] if flat.dtype.names else flat
            preview.take(flat)
            if flat.dtype.kind != "O":
                for box in blocks_of(flat.shape, 1 << 20):
                    statistics.take(flat[box.key])
                meter.advance(flat.nbytes)
    shape, size = list(tensor.shape), format_size(tensor.nbytes)
    click.echo(f"{tensor.name!r}: {tensor.dtype_name} {shape}, {size}\n{preview}")
    for line in statistics.lines():
        click.echo(line)


class _Preview:
    """Keeps the elements that NumPy would print: all of a small tensor, or else its corners."""

    def __init__(self, shape: Shape) -> None:
        self._size = math.prod(shape)
        self._edge = _EDGE if len(shape) < 5 else 1
        axes = [
            np.arange(n) if self._is_whole(n) else np.r_[: self._edge + 1, n - self._edge : n]
            for n in (shape if self._size else (0,))
        ]
        if math.prod(map(len, axes)) > 100 * _IN_FULL:  # very many axes: show it flat
            shape, axes = (self._size,), [np.r_[: self._edge + 1, -self._edge : 0] % self._size]
        self._shape = tuple(map(len, axes))
        self._positions = np.zeros(1, np.int64)
        for axis, length in zip(axes, shape, strict=False):
            self._positions = (self._positions[:, None] * length + axis).ravel()
        self._kept: list[Array] = []

    def _is_whole(self, length: int) -> bool:
        return self._size <= _IN_FULL or length <= 2 * self._edge

    def take(self, flat: Array) -> None:
        self._kept.append(flat[self._positions[self._positions < len(flat)]])
        self._positions = self._positions[len(self._kept[-1]) :] - len(flat)

    def __str__(self) -> str:
        values = np.concatenate(self._kept).reshape(self._shape)
        threshold = _IN_FULL if self._size <= _IN_FULL else 0
        return np.array2string(
            values, threshold=threshold, edgeitems=self._edge, formatter={"object": _shortened}
        )


def _shortened(item: object) -> str:
    if isinstance(item, bytes) and len(item) > 200:
        return f"{item[:200]!r}... ({len(item)} bytes)"
    return repr(item)


class _Statistics:
    def __init__(self) -> None:
        self._count = self._zeros = self._nans = self._infinities = 0
        self._mean = self._squares = 0.0
        self._extremes: list[Any] = []
        self._subject = ""

    def take(self, flat: Array) -> None:
        if flat.dtype.kind == "c":
            flat, self._subject = np.abs(flat), " (of the magnitudes)"
        with np.errstate(all="ignore"):
            values = flat.astype(np.float64)
            finite = values[np.isfinite(values)]
            nans = int(np.isnan(values).sum())
            self._nans += nans
            self._infinities += len(values) - len(finite) - nans
            self._zeros += len(values) - int(np.count_nonzero(values))
            if len(finite):
                exact = flat if flat.dtype.kind in "iu" else finite
                self._extremes += [exact.min().item(), exact.max().item()]
                self._merge(len(finite), float(finite.mean()), float(finite.var()))

    def _merge(self, count: int, mean: float, variance: float) -> None:
        total, shift = self._count + count, mean - self._mean
        self._squares += variance * count + self._count * count / total * shift * shift
        self._mean += shift * count / total
        self._count = total

    def lines(self) -> Iterable[str]:
        if self._count:
            low, high = min(self._extremes), max(self._extremes)
            form, spread = "d" if isinstance(low, int) else ".7g", self._squares / self._count
            yield (
                f"min {low:{form}}, max {high:{form}}, mean {self._mean:.7g}, "
                f"std {math.sqrt(spread):.7g}{self._subject}"
            )
        if self._count or self._nans or self._infinities:
            yield f"zeros {self._zeros}, NaN {self._nans}, infinite {self._infinities}"
