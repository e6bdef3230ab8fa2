import pytest

from tests.checkpoints import save_tiny
from tests.worker.kv_transfer.helpers import answer, start


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="package")
def expected(model):
    return answer(start(model))[0]
