"""A `tensorflow` package that has the read side of checkpoints, and nothing else."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from cloudbundle import train

VERSION = "2.22.0"
"""The TensorFlow whose behaviour is imitated."""


def _some(module: ModuleType, *names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}


def _contents() -> dict[str, Mapping[str, Any]]:
    dtypes = _some(train.dtypes, *train.dtypes.__all__)
    errors = _some(train.errors, *train.errors.__all__)
    readers = _some(train, "CheckpointReader", "NewCheckpointReader")
    loading = _some(
        train, "load_checkpoint", "list_variables", "load_variable", "checkpoints_iterator"
    )
    finding = _some(train, "latest_checkpoint", "get_checkpoint_state", "checkpoint_exists")
    public: dict[str, Mapping[str, Any]] = {
        "": dtypes | {"__version__": VERSION, "VERSION": VERSION, "OpError": train.errors.OpError},
        ".compat": {},
        ".dtypes": dtypes,
        ".dtypes.experimental": dtypes,
        ".errors": errors,
        ".train": readers | loading | finding,
        ".version": {"VERSION": VERSION},
    }
    private: dict[str, Mapping[str, Any]] = {
        ".pywrap_tensorflow": readers,
        ".python": {},
        ".python.checkpoint": {},
        ".python.checkpoint.checkpoint_management": finding,
        ".python.framework": {},
        ".python.framework.dtypes": dtypes,
        ".python.framework.errors": errors,
        ".python.framework.errors_impl": errors,
        ".python.pywrap_tensorflow": readers,
        ".python.training": {},
        ".python.training.checkpoint_management": finding,
        ".python.training.checkpoint_utils": loading,
        ".python.training.py_checkpoint_reader": readers,
    }
    # Scripts write `tf.compat.v1` also where `tf` is that module already.
    versions = [".compat.v1", ".compat.v2"]
    roots = ["", *versions, *(outer + inner for outer in versions for inner in versions)]
    modules = {root + name: content for root in roots for name, content in public.items()}
    return {"tensorflow" + name: content for name, content in (modules | private).items()}


class _Importer(MetaPathFinder, Loader):
    """Modules are made on demand, so no library sees TensorFlow unless the script imports it."""

    def __init__(self) -> None:
        self._contents = _contents()

    def find_spec(self, fullname: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if fullname in self._contents:
            return ModuleSpec(fullname, self, is_package=True)
        if fullname.startswith("tensorflow."):
            # With `name=fullname`, `from tensorflow import keras` would lose this message.
            raise ModuleNotFoundError(_needs_tensorflow(fullname), name="tensorflow")
        return None

    def exec_module(self, module: ModuleType) -> None:
        content = self._contents[module.__name__]
        parts = [name.rpartition(".") for name in self._contents]
        children = [child for parent, _, child in parts if parent == module.__name__]
        vars(module).update(content, __all__=[*content, *children])
        vars(module)["__getattr__"] = partial(self._missing, module.__name__)

    def _missing(self, module: str, attribute: str) -> ModuleType:
        name = f"{module}.{attribute}"
        if name not in self._contents:
            raise AttributeError(_needs_tensorflow(name))
        return import_module(name)


def _needs_tensorflow(name: str) -> str:
    return (
        f"{name} needs real TensorFlow. `cloudbundle run` stands in only for reading checkpoints: "
        "remove this use, or install TensorFlow and run the script with python."
    )


def install() -> None:
    """Make `import tensorflow` give the stand-in, even where the real one is installed."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "tensorflow"]:
        del sys.modules[name]
    sys.meta_path.insert(0, _Importer())
    # A child that multiprocessing spawns gets our sys.path, but not our importers.
    sys.path.insert(1, str(Path(__file__).with_name("search_path")))


def take_over_import() -> None:
    """Install, from within an `import tensorflow` that is under way."""
    importer = _Importer()
    sys.meta_path.insert(0, importer)
    module = module_from_spec(ModuleSpec("tensorflow", importer, is_package=True))
    importer.exec_module(module)
    sys.modules["tensorflow"] = module
