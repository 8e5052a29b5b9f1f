import pytest

from tests.commit import jobs


@pytest.fixture(params=["local", "s3", "gcs", pytest.param("gcs-no-move", marks=pytest.mark.slow)])
def any_store(request, make_store):
    return make_store(request.param)


@pytest.fixture
def env(any_store):
    return jobs.serial_env(any_store)


@pytest.fixture
def path(any_store):
    return any_store.url("ckpt")
