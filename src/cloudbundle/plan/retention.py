"""The order in which a folder's checkpoints were saved, and which of them to keep."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from cloudbundle.format import names
from cloudbundle.format.state import State


class Saved(NamedTuple):
    name: str
    """Within the folder."""
    time: float
    preserved: bool = False
    """No limit on the count applies to it."""


def step_of(name: str, stem: str) -> int | None:
    """The step, if this is exactly what a manager of that stem would call a checkpoint."""
    match = re.fullmatch(re.escape(stem) + "-(0|[1-9][0-9]*)", name)
    return int(match[1]) if match else None


def arrange(found: Mapping[str, float], remains: Collection[str], state: State) -> list[Saved]:
    """Oldest first. `found` gives each checkpoint's time; `remains` have only data files left.

    The state file has the last word, since a run that was rolled back saves lower steps later.
    Of the checkpoints that it does not list, one that continues a series was committed just
    before a crash. The others were let go on purpose, as TensorFlow does to preserve one.
    """
    listed = listed_in(state)
    heads = dict(map(_series_and_step, listed))
    older, newer = [], []
    for name in _by_step(found, [name for name in found if name not in listed]):
        series, step = _series_and_step(name)
        preserved = 0 < found[name] <= state.last_preserved or step <= heads.get(series, -1)
        saved = Saved(name, found[name], preserved)
        if series in heads and not preserved:
            newer.append(saved)
        else:
            older.append(saved)
    present = [saved for name, saved in listed.items() if name in found or name in remains]
    return older + present + newer


def expired(
    history: Sequence[Saved], max_to_keep: int | None, is_complete: Callable[[Saved], bool]
) -> list[Saved]:
    """Those that are not preserved, and have `max_to_keep` complete checkpoints after them."""
    if max_to_keep is None or all(saved.preserved for saved in history[:-max_to_keep]):
        return []
    kept = 0
    for position in reversed(range(len(history))):
        kept += is_complete(history[position])
        if kept == max_to_keep:
            return [saved for saved in history[:position] if not saved.preserved]
    return []


def to_state(history: Sequence[Saved], last_preserved: float) -> State:
    """TensorFlow's manager spares an entry whose time is not after `last_preserved`, as we do."""
    times = [
        min(saved.time, last_preserved) if saved.preserved else max(saved.time, last_preserved + 1)
        for saved in history
    ]
    paths = tuple(saved.name for saved in history)
    return State(paths[-1], paths, tuple(times), last_preserved)


def listed_in(state: State) -> dict[str, Saved]:
    """Only the last part of a path counts: the rest is stale once a folder has been moved."""
    times = dict(zip(state.paths, state.timestamps, strict=False))
    listed: dict[str, Saved] = {}
    for path in filter(None, [*state.paths, state.latest]):
        name = re.split(r"[/\\]", path)[-1]
        if shards := names.V1_PATTERN.fullmatch(name):
            name = shards["prefix"]
        time = times.get(path, 0.0)
        listed.pop(name, None)
        listed[name] = Saved(name, time, time <= state.last_preserved)
    return listed


def _series_and_step(name: str) -> tuple[str, int]:
    """The step is the last number in the name."""
    match = re.fullmatch(r"(?s)(.*?)([0-9]{1,30})([^0-9]*)", name)
    return (f"{match[1]}/{match[3]}", int(match[2])) if match else (name, 0)


def _by_step(times: Mapping[str, float], chosen: Sequence[str]) -> list[str]:
    """Steps order a series, as copying changes times. The series written last comes last."""
    places = {name: _series_and_step(name) for name in chosen}
    ends: dict[str, float] = {}
    for name, (series, _) in places.items():
        ends[series] = max(ends.get(series, 0.0), times[name])
    return sorted(chosen, key=lambda name: (ends[places[name][0]], places[name], name))
