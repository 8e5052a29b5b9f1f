"""fsspec's own tests of `get`, the only part of its suite that does not write.

They ask for files without a suffix, so here the suffix is switched off. The scenarios are built
by fsspec in memory, and then saved as a checkpoint.
"""

import posixpath
import uuid

import fsspec
import numpy as np
import pytest
from fsspec.tests import abstract

import cloudbundle as cb
from cloudbundle.filesystem import paths, tree

SCENARIOS = {
    "fs_bulk_operations_scenario_0": "_bulk_operations_scenario_0",
    "fs_glob_edge_cases_files": "_glob_edge_cases_files",
    "fs_dir_and_file_with_same_name_prefix": "_dir_and_file_with_same_name_prefix",
}


class TestGet(abstract.AbstractGetTests, abstract.AbstractFixtures):
    # One writes to the tree, and the other takes each file's content for text.
    test_get_directory_recursive = None
    test_get_with_source_and_destination_as_list = None

    @pytest.fixture
    def fs(self, request, tmp_path_factory, monkeypatch):
        monkeypatch.setattr(paths, "SUFFIX", "")
        monkeypatch.setattr(tree, "SUFFIX", ".none")
        memory, root = fsspec.filesystem("memory"), f"/{uuid.uuid4().hex}"
        (builder,) = (SCENARIOS[name] for name in request.fixturenames if name in SCENARIOS)
        getattr(self, builder)(memory, posixpath.join, root)
        names = [posixpath.relpath(path, root) for path in memory.find(root)]
        memory.rm(root, recursive=True)
        prefix = tmp_path_factory.mktemp("scenario") / "ckpt"
        cb.save(prefix, {f"run/{name}": np.int8(1) for name in names}, durable=False)
        return fsspec.filesystem("bundle", fo=prefix)

    @pytest.fixture
    def fs_join(self):
        return posixpath.join

    @pytest.fixture
    def fs_bulk_operations_scenario_0(self):
        return "run/source"

    @pytest.fixture
    def fs_glob_edge_cases_files(self):
        return "run/source"

    @pytest.fixture
    def fs_dir_and_file_with_same_name_prefix(self):
        return "run/source"
