"""`python guard.py FOLDER COMMAND...` runs a server for as long as our parent wants it.

The parent holds our standard input. When it writes a byte or dies, even by SIGKILL, the
server is killed and its folder removed.
"""

import os
import shutil
import subprocess
import sys
import threading


def main(folder: str, *command: str) -> None:
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def kill_when_released() -> None:
        os.read(0, 1)
        server.kill()

    threading.Thread(target=kill_when_released, daemon=True).start()
    server.wait()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
