"""The options and the output that commands share."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import click

from cloudbundle.errors import CloudBundleError, InvalidArgumentError, printable
from cloudbundle.progress import Progress
from cloudbundle.sizes import DEFAULT_BUDGET, parse_size

F = TypeVar("F", bound=Callable[..., Any])

_ALWAYS_TEXT = ("key", "secret", "token", "password", "username", "profile", "project", "id")


class Size(click.ParamType):  # type: ignore[type-arg]
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return parse_size(value, "it")
        except InvalidArgumentError as error:
            self.fail(error.message, param, ctx)


def options_flag(*flags: str, help: str) -> Callable[[F], F]:
    """A repeatable KEY=VALUE flag that arrives as a dict of storage options."""
    return click.option(*flags, multiple=True, metavar="KEY=VALUE", callback=_to_dict, help=help)


def _to_dict(ctx: click.Context, param: click.Parameter, pairs: Sequence[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key.strip():
            raise click.BadParameter("write it as KEY=VALUE.")  # the text may be a secret
        *parents, name = key.strip().split(".")
        level = options
        for parent in parents:
            level = level.setdefault(parent, {})
            if not isinstance(level, dict):
                raise click.BadParameter(f"{parent} is given both as a value and as a group.")
        level[name] = text if name.lower().endswith(_ALWAYS_TEXT) else _typed(text)
    return options


def _typed(text: str) -> Any:
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError:
        return text


storage_flag = options_flag(
    "-o",
    "--option",
    "storage_options",
    help="A storage option, such as anon=true (S3), token=anon (GCS) or deadline=30.",
)
source_flag = options_flag(
    "--source-option", "source_options", help="A storage option for the source alone."
)
target_flag = options_flag(
    "--target-option", "target_options", help="A storage option for the target alone."
)
dry_run_flag = click.option("--dry-run", is_flag=True, help="Say what would be done, and stop.")
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
overwrite_flag = click.option("--overwrite", is_flag=True, help="Replace an existing checkpoint.")
budget_flag = click.option(
    "--memory-budget",
    type=Size(),
    default=DEFAULT_BUDGET,
    show_default=True,
    help="The most bytes to have in flight.",
)


@contextmanager
def progress_bar(label: str) -> Iterator[Progress | None]:
    """A bar on a terminal, once the work has lasted half a second."""
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    # tqdm draws nothing where a terminal gives its size as 0, as in many containers.
    width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
    look: dict[str, Any] = {"ncols": width - 1, "nrows": 24, "unit": "B", "unit_scale": True}
    with tqdm(desc=printable(label), delay=0.5, leave=False, **look) as bar:

        def show(done: int, total: int | None) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show


def print_json(value: Any) -> None:
    """Reports and errors become objects; the properties of a report are included."""
    click.echo(json.dumps(value, indent=2, default=_plain))


def _plain(value: Any) -> Any:
    if isinstance(value, CloudBundleError):
        about = {"path": value.path, "tensor": value.tensor, "message": value.message}
        return {"error": type(value).__name__, **about}
    if not is_dataclass(value):
        raise TypeError(f"{type(value).__name__} has no JSON form")
    properties = [name for name, one in vars(type(value)).items() if isinstance(one, property)]
    return {name: getattr(value, name) for name in [f.name for f in fields(value)] + properties}


def print_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The last column is a number. Text from files is escaped."""
    lines = [[printable(cell) for cell in row] for row in (heading, *rows)]
    widths = [min(max(map(len, column)), 100) for column in zip(*lines, strict=True)]
    pattern = "  ".join([*(f"{{:<{width}}}" for width in widths[:-1]), f"{{:>{widths[-1]}}}"])
    click.echo("\n".join(pattern.format(*line) for line in lines))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
