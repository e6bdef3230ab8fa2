import pytest

from minivllm.kernels.cpu import available_isas, native_module


@pytest.fixture(params=["avx512_bf16", "avx512_vnni", "avx512", "avx2", "portable"])
def module(request):
    if request.param not in available_isas():
        pytest.skip(f"this processor or build lacks {request.param}")
    return native_module(request.param)
