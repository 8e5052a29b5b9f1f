"""Help for testing an Env, and code that runs on one. Provisional: it may change."""

from typing import TYPE_CHECKING, Any

from cloudbundle.testing.faults import Call, FaultEnv

if TYPE_CHECKING:
    from cloudbundle.testing.conformance import EnvConformance

__all__ = ["Call", "EnvConformance", "FaultEnv"]


def __getattr__(name: str) -> Any:
    if name == "EnvConformance":  # it needs pytest, and FaultEnv does not
        from cloudbundle.testing.conformance import EnvConformance

        return EnvConformance
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
