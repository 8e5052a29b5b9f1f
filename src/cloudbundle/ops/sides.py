"""The two stores of an operation that has a source and a target."""

from __future__ import annotations

from cloudbundle.env.base import Env
from cloudbundle.env.resolve import Options, PathLike, resolve


def resolve_side(
    path: PathLike, shared: Options, own: Options, shared_env: Env | None, own_env: Env | None
) -> tuple[Env, str]:
    """What is given for this side alone wins over what is given for both."""
    if own_env:
        return resolve(path, own, own_env)
    return resolve(path, {**(shared or {}), **(own or {})}, None if own else shared_env)
