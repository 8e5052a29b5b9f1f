"""Local clusters of Ray and Dask that stay on loopback."""

import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock


@contextmanager
def ray_cluster(workers: int) -> Iterator[Any]:
    """The `ray` module, connected to a cluster of its own. Do not import Ray beforehand."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        # Even with usage statistics off, Ray asks the clouds' metadata servers where it runs,
        # unless it finds this file in the home folder.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        settings = {
            "HOME": home,
            "USERPROFILE": home,
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else it swaps 127.0.0.1 for a public IP
        }
        with mock.patch.dict(os.environ, settings):
            import ray

            ray.init(
                "local",
                num_cpus=workers,
                num_gpus=0,
                include_dashboard=False,
                object_store_memory=100 << 20,
                _node_ip_address="127.0.0.1",
                _temp_dir=home,
            )
            try:
                yield ray
            finally:
                ray.shutdown()


@contextmanager
def dask_cluster(workers: int) -> Iterator[Any]:
    """The client of a cluster of worker processes, which is Dask's scheduler meanwhile."""
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",  # its HTTP server would listen on every address
            scheduler_kwargs={"dashboard": False},
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client
