"""A nested state dict as named tensors, and an outline in JSON that holds all the rest.

In an outline a plain value is itself. Anything else is a pair of a kind and its content:
["dict", [[key, outline], ...]], ["list", [...]], ["tuple", [...]], ["bytes", hex], or
["tensor" | "sharded" | "array", name].
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, TypeAlias

import numpy as np

from cloudbundle.errors import CorruptError, MismatchError, TensorNotFoundError, UnsupportedError
from cloudbundle.frameworks import is_torch

Outline: TypeAlias = Any
Fetch: TypeAlias = Callable[[str, str], Any]
"""From the kind and the name of a stored tensor to its value."""

_PLAIN = (type(None), bool, int, float, str)
_TENSORS = ("tensor", "sharded", "array")


def flatten(value: Any, tensors: dict[str, Any], path: tuple[str, ...] = ()) -> Outline:
    """The outline of a value. Its tensors are added to `tensors`."""
    name = "/".join(path)
    if _is_tensor(value):
        if name in tensors:
            raise MismatchError("two nested keys join to this one name. Rename one.", tensor=name)
        tensors[name] = value
        kind = "sharded" if hasattr(value, "device_mesh") else "tensor"
        return [kind if is_torch(value) else "array", name]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, Mapping):
        if not all(isinstance(key, _PLAIN) for key in value):
            raise UnsupportedError("its keys must be strings or numbers.", tensor=name)
        return ["dict", [[k, flatten(v, tensors, (*path, str(k)))] for k, v in value.items()]]
    if isinstance(value, list | tuple):
        items = [flatten(item, tensors, (*path, str(at))) for at, item in enumerate(value)]
        return ["list" if isinstance(value, list) else "tuple", items]
    raise UnsupportedError(
        f"a {type(value).__name__} cannot be saved, as nothing is pickled. Give its state_dict(), "
        "or tensors, numbers, strings, lists and dicts.",
        tensor=name,
    )


def merge(first: Outline, other: Outline, path: tuple[str, ...] = ()) -> Outline:
    """What two ranks hold together. Each may have keys of its own, but shared ones must agree."""
    if _kind(first) == _kind(other) == "dict":
        items = dict(first[1])
        for key, item in other[1]:
            items[key] = merge(items[key], item, (*path, str(key))) if key in items else item
        return ["dict", [list(pair) for pair in items.items()]]
    if json.dumps(first) != json.dumps(other):  # as text, a NaN equals itself
        raise MismatchError(
            "the ranks hold different values for it. Make them agree, or give each rank a key of "
            "its own.",
            tensor="/".join(path),
        )
    return first


def parse(text: bytes) -> Outline:
    try:
        outline = json.loads(text)
        _build(outline, lambda kind, name: name + "")
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise CorruptError("the outline of the state dict is damaged. Save it again.") from error
    return outline


def fill(template: Any, outline: Outline, fetch: Fetch, path: tuple[str, ...] = ()) -> Any:
    """The template's own tensors, with what is stored in place of all its other values.

    A part with no tensor in it, such as a new optimizer's state, is replaced as a whole.
    """
    if _is_tensor(template):
        return template
    if (path or not template) and not _holds_tensor(template):
        return _build(outline, fetch)
    is_dict, kind = isinstance(template, Mapping), _kind(outline)
    stored = dict(outline[1]) if kind == "dict" else {}
    stored = dict(enumerate(outline[1])) if kind in ("list", "tuple") else stored
    filled = {}
    for key, item in template.items() if is_dict else enumerate(template):
        inner = (*path, str(key))
        if key not in stored and not _holds_tensor(item):
            raise TensorNotFoundError("the checkpoint has no such value.", tensor="/".join(inner))
        filled[key] = fill(item, stored.get(key), fetch, inner)
    if is_dict:
        return filled
    return list(filled.values()) if isinstance(template, list) else tuple(filled.values())


def update(template: MutableMapping[Any, Any], filled: Mapping[Any, Any]) -> None:
    """Keep the template's own dicts, as PyTorch hangs version numbers on those of modules."""
    for key, value in filled.items():
        own = template.get(key)
        if isinstance(own, MutableMapping) and _holds_tensor(own):
            update(own, value)
        else:
            template[key] = value


def tensors_of(value: Any, path: tuple[str, ...] = ()) -> dict[str, Any]:
    if _is_tensor(value):
        return {"/".join(path): value}
    found: dict[str, Any] = {}
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            found.update(tensors_of(item, (*path, str(key))))
    return found


def _build(outline: Outline, fetch: Fetch) -> Any:
    kind = _kind(outline)
    if kind is None:
        return outline
    content = outline[1]
    if kind in _TENSORS:
        return fetch(kind, content)
    if kind == "bytes":
        return bytes.fromhex(content)
    if kind == "dict":
        return {key: _build(item, fetch) for key, item in content}
    return {"list": list, "tuple": tuple}[kind](_build(item, fetch) for item in content)


def _kind(outline: Outline) -> str | None:
    return outline[0] if isinstance(outline, list) else None


def _is_tensor(value: Any) -> bool:
    return is_torch(value) or isinstance(value, np.ndarray)


def _holds_tensor(value: Any) -> bool:
    return bool(tensors_of(value))
