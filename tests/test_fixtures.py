"""The test infrastructure itself: other tests prove nothing if it is wrong."""

import fsspec
import pytest

KINDS = ["local", "moto", "minio", "gcs", "gcs-emulator"]


def filesystem(store):
    options = {"skip_instance_cache": True, "use_listings_cache": False, **store.options}
    return fsspec.core.url_to_fs(store.url(), **options)[0]


@pytest.mark.parametrize("kind", KINDS)
def test_raw_access_and_fsspec_see_the_same_files(make_store, kind):
    store = make_store(kind)
    fs = filesystem(store)
    store.put("a/b c+[1]é", b"raw\r")
    fs.pipe_file(store.url("z"), b"fsspec")
    assert store.files() == ["a/b c+[1]é", "z"]
    assert fs.cat_file(store.url("a/b c+[1]é")) == b"raw\r"
    assert store.get("z") == b"fsspec"
    store.remove("z")
    with pytest.raises(FileNotFoundError):
        store.get("z")
