"""`cloudbundle gc`."""

from __future__ import annotations

from typing import Any

import click

from cloudbundle.cli import common
from cloudbundle.errors import InvalidArgumentError
from cloudbundle.ops.gc import DEFAULT_AGE, GcReport, Leftover, gc, parse_age
from cloudbundle.sizes import format_size


def _to_seconds(ctx: click.Context, param: click.Parameter, text: str) -> float:
    try:
        return parse_age(text)
    except InvalidArgumentError as error:
        raise click.BadParameter(error.message) from None


@click.command("gc")
@click.argument("folder")
@click.option("--delete", is_flag=True, help="Remove the garbage, rather than only list it.")
@click.option(
    "--older-than",
    metavar="AGE",
    default=DEFAULT_AGE,
    show_default=True,
    callback=_to_seconds,
    help="Spare what is younger, such as 30m, 12h or 7d. It must outlast any running save.",
)
@common.json_flag
@common.storage_flag
def command(folder: str, as_json: bool, **options: Any) -> None:
    """Find what crashed saves have left in a folder and below it.

    That is orphaned data files, temp files (TensorFlow's too), the records of sharded saves and
    of copies, and unfinished uploads. Nothing is removed without --delete.

    \b
    Examples:
      cloudbundle gc s3://bucket/run
      cloudbundle gc s3://bucket/run --older-than 7d --delete
    """
    report = gc(folder, **options)
    if as_json:
        return common.print_json(report)
    if leftovers := (*report.garbage, *report.spared):
        rows = [_row(report, one) for one in leftovers]
        common.print_table(("PATH", "KIND", "ACTION", "SIZE"), rows)
    click.echo(_summary(report))


def _row(report: GcReport, one: Leftover) -> tuple[str, ...]:
    action = f"keep: {one.reason}" if one.reason else "deleted" if report.deleted else "to delete"
    size = "?" if one.nbytes is None else format_size(one.nbytes)
    return one.path.removeprefix(report.folder), one.kind, action, size


def _summary(report: GcReport) -> str:
    spared = f" Spared {common.counted(len(report.spared), 'leftover')}." if report.spared else ""
    amount = f"{common.counted(len(report.garbage), 'leftover')} ({format_size(report.nbytes)})"
    if not report.garbage:
        return f"Nothing to delete.{spared}"
    if report.deleted:
        return f"Deleted {amount}.{spared}"
    return f"Would delete {amount}.{spared} This was a dry run: add --delete to do it."
