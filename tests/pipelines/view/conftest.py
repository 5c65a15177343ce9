"""A viewer lasts for one module, since other tests look for threads and processes that were left behind."""

import pytest

from tests.support.viewer import curated_dataset, typed_dataset, viewing


@pytest.fixture(scope="session")
def curated_data(tmp_path_factory):
    return curated_dataset(tmp_path_factory.mktemp("curated"))


@pytest.fixture(scope="module")
def curated(curated_data):
    with viewing(curated_data) as visit:
        assert visit("/documents", where="true").ok  # Its filter's process has then started.
        yield visit


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    with viewing(typed_dataset(tmp_path_factory.mktemp("typed"))) as visit:
        yield visit
