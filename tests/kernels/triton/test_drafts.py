"""Counting accepted draft tokens, and moving the next step past them."""

import pytest
import torch

from minivllm.kernels.types import ForwardBatch
from tests.kernels.triton.backend import reference, triton_kernels


@pytest.fixture(params=["reference", "triton"])
def kernels(request):
    return triton_kernels() if request.param == "triton" else reference()


def ints(kernels, values):
    return torch.tensor(values, dtype=torch.int32, device=kernels.device)


def test_drafts_are_accepted_up_to_the_first_that_differs(kernels):
    longest = list(range(127))
    cases = {  # slot -> its draft, its samples, and the accepted tokens
        3: ([5, 6, 7], [5, 0, 7, 9], 1),
        0: ([], [0], 0),
        6: ([], [], 0),  # a prompt's chunk
        4: ([0, 0], [0, 0, 0], 2),
        1: ([0], [-1, 0], 0),  # a failed sample
        5: (longest, [*longest, 0], 127),
    }
    history, checks, token_ids = ints(kernels, [[0] * 140] * 7), [], []
    for slot, (draft, sampled, _) in cases.items():
        history[slot, 2 * slot :][: len(draft)] = ints(kernels, draft)
        checks.append([slot, len(token_ids), 2 * slot, len(draft)])
        token_ids += sampled
    accepted, checks = ints(kernels, [99] * 7), ints(kernels, checks).T.contiguous()
    kernels.count_accepted(accepted, ints(kernels, token_ids), history, checks)
    assert accepted.tolist() == [cases[slot][2] if slot in cases else 99 for slot in range(7)]


@pytest.mark.parametrize("shift", [0, 1])
def test_a_batch_is_moved_past_the_accepted_tokens(kernels, shift):
    torch.manual_seed(0)
    slots, counts, starts, accepted = [2, 0, 3, 1], [4, 200, 1, 128], [9, 0, 3, 7], [0, 127, 3, 2]
    tables = torch.randint(999, (2, 4, 60), dtype=torch.int32).to(kernels.device)
    history = torch.randint(999, (4, 300), dtype=torch.int32).to(kernels.device)

    def batch_at(starts):
        spans = list(zip(slots, starts, counts, strict=True))
        places = [(slot, start + i) for slot, start, count in spans for i in range(count)]
        owners, positions = ints(kernels, places).T.contiguous()
        mapping = ints(kernels, [[-1] * 400] * 2)[:, : len(places)]
        mapping.copy_(tables[:, owners, positions // 5] * 5 + positions % 5)
        lengths = ints(kernels, [start + count for _, start, count in spans])
        requests = ints(kernels, [0, 4, 204, 205, 333]), lengths, ints(kernels, slots)
        tokens = history[owners, positions + shift], positions
        return ForwardBatch(*tokens, *requests, tables, mapping, 200, history=history)

    batch, offsets = batch_at(starts), [accepted[slot] for slot in slots]
    assert kernels.skip_accepted(batch, ints(kernels, accepted), 5, shift).tolist() == offsets
    expected = batch_at([start + offset for start, offset in zip(starts, offsets, strict=True)])
    for name in ("token_ids", "positions", "seq_lens", "slot_mapping"):
        assert torch.equal(getattr(batch, name), getattr(expected, name)), name
