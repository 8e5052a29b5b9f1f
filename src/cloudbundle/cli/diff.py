"""`cloudbundle diff`."""

from __future__ import annotations

import math
import sys
from typing import Any

import click

from cloudbundle.cli import common
from cloudbundle.errors import printable
from cloudbundle.ops.diff import Change, DiffReport, diff


@click.command("diff")
@click.argument("a")
@click.argument("b")
@click.option("--values", is_flag=True, help="Read all values, and give the largest difference.")
@click.option("--rtol", type=float, help="Allow this share of B's value. Implies --values.")
@click.option("--atol", type=float, help="Allow this much difference. Implies --values.")
@common.budget_flag
@common.json_flag
@common.storage_flag
@common.source_flag
@common.target_flag
def command(a: str, b: str, as_json: bool, **options: Any) -> None:
    """List the tensors that were added, removed or changed from A to B.

    Exits with 0 if the two are equal, 1 if they differ and 2 on trouble. For storage options, A
    is the source and B the target.

    \b
    Examples:
      cloudbundle diff ./run/ckpt-900 s3://bucket/run/ckpt-900
      cloudbundle diff --atol 1e-6 old.ckpt model.safetensors
    """
    with common.progress_bar("diff") as progress:
        report = diff(a, b, progress=progress, **options)
    if as_json:
        common.print_json(report)
    else:
        lines = [f"- {name}" for name in report.removed] + [f"+ {name}" for name in report.added]
        lines += [f"~ {name}: {_describe(change)}" for name, change in report.changed.items()]
        click.echo("\n".join([*map(printable, lines), _summary(report)]))
    sys.exit(0 if report.equal else 1)


def _describe(change: Change) -> str:
    parts = []
    if change.reason == "checksum":
        parts.append("checksums differ")
    elif change.reason != "values":
        sides = zip(change.dtypes, change.shapes, strict=True)
        parts.append(" -> ".join(f"{dtype} {list(shape)}" for dtype, shape in sides))
    if change.differing is not None:
        elements = common.counted(math.prod(change.shapes[0]), "element")
        parts.append(f"differs in {change.differing:,} of {elements}")
    if change.not_finite:
        parts.append(f"{change.not_finite:,} by NaN or infinity")
    if change.largest_difference:
        parts.append(f"largest difference {_number(change.largest_difference)}")
    return ", ".join(parts)


def _summary(report: DiffReport) -> str:
    sentences = [f"Equal: {common.counted(report.unchanged, 'tensor')}."]
    if not report.equal:
        sentences = [
            f"Different: {len(report.added):,} added, {len(report.removed):,} removed, "
            f"{len(report.changed):,} changed, {report.unchanged:,} unchanged."
        ]
    if report.by_checksum:
        sentences.append(f"Compared {report.by_checksum:,} by their checksums, from the indexes.")
    if report.by_values:
        sentences.append(f"Compared {report.by_values:,} by their values.")
    if report.largest_difference is not None:
        sentences.append(f"The largest difference is {_number(report.largest_difference)}.")
    return " ".join(sentences)


def _number(number: int | float) -> str:
    return str(number) if isinstance(number, int) else f"{number:.6g}"
