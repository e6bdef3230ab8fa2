import pytest

from tests.worker.gpu.simulate import save_windowed


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """With a sliding window in one of its two layers."""
    return save_windowed(tmp_path_factory.mktemp("model"))
