"""A short, seeded run of each fuzz target. scripts/fuzz.py makes a long one."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("parser", TARGETS)
@given(data=st.data())
def test_malformed_files_give_values_or_our_errors(parser, tmp_path, data):
    TARGETS[parser](data.draw, tmp_path)
