"""The command line among its neighbours: the shell, pipes and redirections."""

import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

import cloudbundle as cb
from cloudbundle.cli import COMMANDS, main


def completions(line):
    environ = {
        "_CLOUDBUNDLE_COMPLETE": "bash_complete",
        "COMP_WORDS": f"cloudbundle {line}",
        "COMP_CWORD": str(len(line.split())),
    }
    return CliRunner().invoke(main, env=environ, prog_name="cloudbundle").output.split()


def test_completion_offers_commands_options_and_files():
    assert completions("ve") == ["plain,verify"]
    assert completions("convert --weig") == ["plain,--weights-only"]
    for line in [f"{name} ./ru" for name in COMMANDS] + ["cp a ./ru", f"run {__file__!r} ./ru"]:
        assert completions(line) == ["file,./ru"], line
    assert completions("show ckpt ker") == []


def test_version_and_examples():
    assert cb.__version__ in CliRunner().invoke(main, ["--version"]).output
    for name in COMMANDS:
        examples = CliRunner().invoke(main, [name, "--help"]).output.partition("Example")[2]
        assert f"cloudbundle {name} " in examples


def write_to(output, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", "cloudbundle", *arguments],
        env=os.environ | {"PYTHONUNBUFFERED": ""},
        stdout=output,
        stderr=subprocess.PIPE,
        text=True,
    )
    return done.returncode, done.stderr


@pytest.fixture
def ckpt(tmp_path):
    cb.save(tmp_path / "ckpt", {"step": 1}, durable=False)
    return tmp_path / "ckpt"


@pytest.mark.skipif(os.name == "nt", reason="Windows reports a closed pipe as another error")
def test_a_closed_pipe_is_quiet_and_is_no_difference(ckpt):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert write_to(pipe, "diff", ckpt, ckpt) == (2, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_to_a_full_disk_is_a_plain_error(ckpt):
    with open("/dev/full", "wb") as full:
        assert write_to(full, "ls", ckpt) == (1, "Error: [Errno 28] No space left on device\n")
