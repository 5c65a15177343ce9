import pytest

from tests.support.viewer import curated_dataset, typed_dataset, viewing


@pytest.fixture(scope="session")
def typed(tmp_path_factory):
    with viewing(typed_dataset(tmp_path_factory.mktemp("typed"))) as visit:
        yield visit


@pytest.fixture(scope="session")
def curated(tmp_path_factory):
    with viewing(curated_dataset(tmp_path_factory.mktemp("curated"))) as visit:
        yield visit
