"""Telling optimizer state by its name, in checkpoints that have no object graph."""

from __future__ import annotations

import re
from collections.abc import Collection

_CLASS = (
    r"(?:Adam|AdamW|Adamax|AdaMax|Nadam|LazyAdam|AdamWeightDecay(?:Optimizer)?|Momentum|MomentumW"
    r"|SGD|RMSProp|RMSprop|Adagrad|AdagradDA|ProximalAdagrad|Adadelta|Ftrl|Adafactor|LAMB"
    r"|LARSOptimizer)(?:_[0-9]+)?"
)
_SLOT = re.compile(
    rf"(?s)(.+)(?:/(?:{_CLASS}|(?:adam|lamb)_[mv]|adafactor_(?:m|v[rc]?))|_slot_(?:m|v[rc]?))"
)
_KERAS_SLOT = re.compile(
    rf"(?s)(?:.*/)?{_CLASS}/(.+)/(?:m|v|vhat|mg|rms|momentum|accumulator|linear|accum_(?:grad|var))"
)
_COUNTER = re.compile(
    r"(?s)(?:.*/)?(?:beta[12]_power(?:_[0-9]+)?"
    rf"|{_CLASS}/(?:iter|iterations|beta_[12]|decay|learning_rate|lr|momentum|rho))"
)
_MAX_SCOPES = 8
_MAX_NAME = 1024


def optimizer_state(names: Collection[str]) -> set[str]:
    """A slot counts only if its variable is there too. Moving averages are weights."""

    def is_slot(pattern: re.Pattern[str], name: str) -> bool:
        match = pattern.fullmatch(name)
        parts = match[1].split("/", _MAX_SCOPES) if match else []
        # The optimizer may have put its own scope before the variable's name.
        return any("/".join(parts[at:]) in names for at in range(len(parts)))

    return {
        name
        for name in names
        if len(name) <= _MAX_NAME
        and (is_slot(_SLOT, name) or is_slot(_KERAS_SLOT, name) or _COUNTER.fullmatch(name))
    }
