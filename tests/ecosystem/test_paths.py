"""The mapping between tensor names and the paths of bundle://."""

import glob
import ntpath
import posixpath
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cloudbundle.filesystem.paths import name_of, path_of
from cloudbundle.format.keys import to_name

AWKWARD = [
    *(bytes([byte]) for byte in b"/./\\:*?[] %+a\0\n\xff\xc3"),
    *(b"..", b"::", b".npy", b".NPY", b"%2E", b"%+/", b"con", b"NUL", b"com1", b"C:"),
    *("é".encode(), "\u202e".encode(), b"x" * 237, "😀".encode() * 59),
]
names = st.lists(st.sampled_from(AWKWARD) | st.binary(max_size=3), max_size=8).map(
    lambda pieces: to_name(b"".join(pieces))
)
DEVICES = {"CON", "PRN", "AUX", "NUL", "COM1", "LPT1"}


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("model/wte", "model/wte.npy"),
        ("a/.ATTRIBUTES/VARIABLE_VALUE", "a/.ATTRIBUTES/VARIABLE_VALUE.npy"),
        ("权重/layer 1/conv", "权重/layer 1/conv.npy"),
        ("../../x", ".%2E/.%2E/x.npy"),
        ("./x", "%2E/x.npy"),
        ("/a//b/", "%/a/%/b/%.npy"),
        ("C:\\x", "C%3A%5Cx.npy"),
        ("a::b", "a%3A%3Ab.npy"),
        ("w[0]*?", "w%5B0%5D%2A%3F.npy"),
        ("50%", "50%25.npy"),
        ("a\n\x1b\udcff", "a%0A%1B%FF.npy"),
        ("aux/Nul.txt/com1 ", "%61ux/%4Eul.txt/%63om1%20.npy"),
        ("a.npy/b.npy", "a%2Enpy/b%2Enpy.npy"),
        ("x" * 300, "x" * 240 + "%+/" + "x" * 60 + ".npy"),
    ],
)
def test_spelling(name, path):
    assert path_of(name) == path
    assert name_of(path) == name


@settings(max_examples=500)
@given(names)
def test_a_path_is_safe_and_leads_back(name):
    path = path_of(name)
    assert name_of(path) == name
    assert posixpath.normpath(f"/target/{path}") == f"/target/{path}"
    assert ntpath.normpath(ntpath.join("D:\\target", path)).split("\\")[2:] == path.split("/")
    assert not glob.has_magic(path)
    assert not re.search(r'[\x00-\x1f\x7f<>:"|]', path)
    for part in path.split("/"):
        assert 0 < len(part.encode()) <= 255
        assert part == part.rstrip(". ")
        assert part.partition(".")[0].rstrip().upper() not in DEVICES
    assert not any(folder.lower().endswith(".npy") for folder in path.split("/")[:-1])


@settings(max_examples=300)
@given(names)
def test_a_name_has_no_second_path(text):
    for path in (text, text + ".npy"):
        name = name_of(path)
        assert name is None or path_of(name) == path


@pytest.mark.parametrize("path", ["w", "%77.npy", "a%3a.npy", "../w.npy", "a//b.npy", "a%+/b.npy"])
def test_other_spellings_name_nothing(path):
    assert name_of(path) is None
