"""Set up a virtual environment with nothing but Python, and run things in it.

    python scripts/dev.py test [PYTEST OPTIONS]    run the tests; --slow adds the long ones
    python scripts/dev.py example NAME [ARGS]      run examples/NAME.py
    python scripts/dev.py benchmark [SECTIONS]     measure it beside its peers
    python scripts/dev.py setup                    only create or update the environment

The environment is .venv in this checkout, or the folder that CLOUDBUNDLE_VENV names.
"""

import hashlib
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = Path(os.environ.get("CLOUDBUNDLE_VENV") or ROOT / ".venv").resolve()
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = str(PROGRAMS / ("python.exe" if os.name == "nt" else "python"))


def set_up():
    """Install this checkout with its test extra, unless that was done for this pyproject.toml."""
    stamp = VENV / "cloudbundle.stamp"
    wanted = hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if os.path.exists(PYTHON) and stamp.exists() and stamp.read_text() == wanted:
        return
    say(f"Setting up {VENV}. This takes a few minutes, and is done once.")
    if not any(PROGRAMS.glob("pip*")) or not os.path.exists(PYTHON):
        run_step(sys.executable, "-m", "venv", str(VENV))
    install = [PYTHON, "-m", "pip", "--disable-pip-version-check", "install", "-q"]
    say("1/2 Installing cloudbundle ...")
    run_step(*install, "--editable", ".")
    say("2/2 Installing the test tools and the embedded servers ...")
    # s3fs holds botocore back, and pip would spend minutes trying each newer boto3 for moto.
    ask = [PYTHON, "-c", "import botocore; print(botocore.__version__)"]
    botocore = subprocess.check_output(ask, text=True).strip()
    run_step(*install, "--editable", ".[test]", f"boto3<={botocore}")
    stamp.write_text(wanted)
    activate = PROGRAMS / "activate"
    say(f"To use it from this shell: {activate if os.name == 'nt' else f'source {activate}'}\n")


def say(message):
    print(message, file=sys.stderr)


def run_step(*command):
    if subprocess.call(command, cwd=ROOT):
        sys.exit(f"Set-up failed at: {' '.join(command)}")


def example_path(name):
    examples = {path.stem: path for path in sorted((ROOT / "examples").glob("*.py"))}
    if Path(name).stem not in examples:
        usage(f"Name one of the examples: {', '.join(examples)}")
    return str(examples[Path(name).stem])


def usage(message):
    say(message)
    sys.exit(2)


def run_python(*arguments):
    """Run the environment's Python in the checkout, where it can import moto_fixtures."""
    set_up()
    environ = dict(os.environ)
    for name, folder in (("PATH", PROGRAMS), ("PYTHONPATH", ROOT)):
        environ[name] = os.pathsep.join(filter(None, [str(folder), environ.get(name)]))
    child = subprocess.Popen([PYTHON, *arguments], cwd=ROOT, env=environ)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The child gets Ctrl-C too; let it finish.
    sys.exit(child.wait())


def main(command="", *arguments):
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"cloudbundle needs Python 3.10 or later, and this is {sys.version.split()[0]}.")
    if command == "test":
        run_python("-m", "pytest", "-n", "2", *arguments)
    elif command == "example":
        run_python(example_path(arguments[0] if arguments else ""), *arguments[1:])
    elif command == "benchmark":
        set_up()
        run_step(PYTHON, "-m", "pip", "--disable-pip-version-check", "install", "-q", "matplotlib")
        run_python("-m", "benchmarks", *arguments)
    elif command == "setup":
        set_up()
    elif command in ("-h", "--help"):
        print(__doc__)
    else:
        usage(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])
