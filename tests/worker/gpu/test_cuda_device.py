"""CudaDevice itself: against the signatures of this torch's CUDA API, and on a card."""

import gc
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from minivllm.protocol.errors import WorkerDiedError
from minivllm.worker.gpu.cuda_device import CudaDevice
from minivllm.worker.gpu.pinned_transfer import PinnedTransfer


@pytest.fixture
def cuda(monkeypatch):
    """Takes only the names and arguments that torch.cuda takes."""
    fake = mock.create_autospec(torch.cuda)
    fake.Event.return_value.query.return_value = True
    fake.current_device.return_value = 1
    fake.mem_get_info.return_value = (3, 8)
    fake.get_device_properties.return_value = mock.Mock(major=8, minor=9)
    fake.memory_allocated.return_value, fake.max_memory_allocated.return_value = 10, 25
    fake.stream.return_value = mock.MagicMock(**{"__exit__.return_value": False})
    monkeypatch.setattr(
        "minivllm.worker.gpu.cuda_device.torch", mock.Mock(cuda=fake, device=torch.device)
    )
    return fake


def test_memory_events_and_the_sync_check(cuda):
    gpu = CudaDevice()
    assert (gpu.device.index, gpu.spec.capability) == (1, 89)
    assert (gpu.memory_bytes(), gpu.dry_run(lambda: None)) == ((8, 3), 15)
    gpu.selected()
    cuda.Event.return_value.reset_mock()
    gpu.record_event()()
    assert [call[0] for call in cuda.Event.return_value.mock_calls] == ["record", "query"]
    with gpu.forbid_syncs():
        cuda.set_sync_debug_mode.assert_called_once_with("error")
    cuda.set_sync_debug_mode.assert_called_with(cuda.get_sync_debug_mode.return_value)


def test_a_timer_waits_only_when_it_is_read(cuda):
    event = cuda.Event.return_value
    event.elapsed_time.return_value = 2.5  # milliseconds
    read = CudaDevice().start_timer()()
    assert [call[0] for call in event.mock_calls] == ["record", "record"]
    assert read() == 0.0025
    cuda.Event.assert_called_with(enable_timing=True)


def test_memory_outside_torch(cuda):
    cuda.memory_reserved.return_value = 4
    assert CudaDevice().bytes_outside_torch() == 1


def test_a_hung_gpu_is_given_up_and_its_wait_does_not_look_like_work(cuda, monkeypatch):
    clock = SimpleNamespace(now=0, asleep=0)

    def query():
        clock.now += 5e-6
        return False

    def sleep(seconds):
        clock.now, clock.asleep = clock.now + seconds, clock.asleep + seconds

    fake_time = SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep)
    monkeypatch.setattr("minivllm.worker.gpu.cuda_device.time", fake_time)
    cuda.Event.return_value.query = query
    with pytest.raises(WorkerDiedError, match=r"no step in 60 s \(--gpu-timeout-seconds\)"):
        CudaDevice(60).record_event()()
    assert 60 < clock.now < 61
    assert clock.asleep > 0.999 * clock.now


def test_graphs_share_a_pool_and_an_error_leaves_no_capture_open(cuda):
    gpu, graph = CudaDevice(), cuda.CUDAGraph.return_value

    def capture_one_and_a_half():
        with gpu.capturing():
            assert not gc.isenabled()
            gpu.begin_graph()
            gpu.end_graph()()
            gpu.begin_graph()
            raise KeyError

    with pytest.raises(KeyError):
        capture_one_and_a_half()
    calls = [call[0] for call in graph.mock_calls]
    assert calls == ["capture_begin", "capture_end", "replay", "capture_begin", "capture_end"]
    pools = {call.kwargs["pool"] for call in graph.capture_begin.mock_calls}
    assert pools == {cuda.graph_pool_handle.return_value}
    assert gc.isenabled()


@pytest.mark.gpu
def test_copies_queued_behind_a_busy_card_keep_their_contents():
    gpu = CudaDevice()
    transfer, array, busy = PinnedTransfer(gpu), np.zeros(64, np.int32), []
    x = torch.ones(8192, 8192, device=gpu.device)
    with gpu.forbid_syncs():
        for value in range(50):
            torch.mm(x, x)
            array[:] = value
            busy.append(transfer.download(transfer.upload(array)))
    assert [read() for read in busy] == [[[value] * 64] for value in range(50)]
