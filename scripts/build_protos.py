"""Compile protos/wire.proto into the checked-in descriptor set and stubs.

With --check, only compare the descriptor set: the stubs' text varies with the compiler.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / "src/cloudbundle/format"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "wire.binpb")
        arguments = [f"-I{ROOT / 'protos'}", f"-o{built}", f"--pyi_out={folder}", "wire.proto"]
        if protoc.main(["protoc", *arguments]):
            sys.exit("protos/wire.proto does not compile")
        if "--check" not in sys.argv:
            shutil.copy(built, TARGET)
            shutil.copy(Path(folder, "wire_pb2.pyi"), TARGET / "wire.pyi")
        elif built.read_bytes() != (TARGET / built.name).read_bytes():
            sys.exit("wire.binpb is out of date: run scripts/build_protos.py")


if __name__ == "__main__":
    main()
