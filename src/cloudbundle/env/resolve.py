"""From a path as a user gives it to the Env that serves it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from cloudbundle.env.base import Env
from cloudbundle.env.local import LocalEnv

PathLike: TypeAlias = str | os.PathLike[str]
Options: TypeAlias = Mapping[str, Any] | None


def resolve(
    path: PathLike, storage_options: Options = None, env: Env | None = None
) -> tuple[Env, str]:
    env = env or LocalEnv(**(storage_options or {}))
    return env, env.normalize(os.fsdecode(path))
