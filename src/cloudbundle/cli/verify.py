"""`cloudbundle verify`."""

from __future__ import annotations

import sys
from typing import Any

import click

from cloudbundle.cli import common
from cloudbundle.errors import printable
from cloudbundle.ops.verify import verify
from cloudbundle.sizes import format_size


@click.command("verify")
@click.argument("path")
@click.option("--quick", is_flag=True, help="Check presence, sizes and slice coverage only.")
@common.budget_flag
@common.json_flag
@common.storage_flag
def command(path: str, as_json: bool, **options: Any) -> None:
    """Check every checksum, and report all damage.

    \b
    Examples:
      cloudbundle verify s3://bucket/run/ckpt-900
      cloudbundle verify --quick ./run
    """
    with common.progress_bar("verify") as progress:
        report = verify(path, progress=progress, **options)
    tensors = common.counted(report.tensors, "tensor")
    if as_json:
        common.print_json(report)
    elif report.ok:
        checked = "present and complete; no values were checked"
        if report.checked_bytes:
            checked = f"{format_size(report.checked_bytes)} match their checksums"
        click.echo(f"{printable(report.path)}: OK. {tensors}, {checked}.")
    else:
        for problem in report.problems:
            click.echo(problem, err=True)
        damaged = f"; {len(report.damaged):,} of {tensors} cannot be read" if report.damaged else ""
        click.echo(f"Error: {common.counted(len(report.problems), 'problem')}{damaged}.", err=True)
    sys.exit(0 if report.ok else 1)
