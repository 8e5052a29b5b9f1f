"""`python -m scripts.check_install PYTHON...`: can each installed copy save to and load from S3?"""

import os
import subprocess
import sys
import tempfile

from moto_fixtures import loopback_environment, minio_server

ROUND_TRIP = """
import sys
import numpy as np
import cloudbundle as cb

assert cb.__file__.startswith(sys.prefix), cb.__file__
weights = np.arange(12.0).reshape(3, 4)
cb.save(sys.argv[1], {"weights": weights})
assert np.array_equal(cb.load(sys.argv[1])["weights"], weights)
print("Saved to and loaded from S3 with", cb.__file__)
"""


def main(*pythons):
    loopback_environment()
    with minio_server() as server, tempfile.TemporaryDirectory() as elsewhere:
        for python in pythons:
            url = f"{server.new_bucket()}/ckpt"
            options = {"cwd": elsewhere, "env": {**os.environ, **server.environ}, "check": True}
            subprocess.run([python, "-I", "-c", ROUND_TRIP, url], **options)
            program = os.path.join(os.path.dirname(python), "cloudbundle")
            subprocess.run([program, "verify", url], **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
