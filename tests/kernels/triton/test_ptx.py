"""The interpreter cannot run inline PTX, so these few instructions are evaluated here."""

import operator

import pytest
import torch

from minivllm.kernels.scheme import TABLES
from tests.loading.quantized.matrices import BLOCK_SCHEMES, name

pytest.importorskip("triton")

from minivllm.kernels.triton.blocks import two_values

BIT_OPS = {"mov": torch.clone, "and": operator.and_, "shl": operator.lshift, "shr": operator.rshift}


def lop3(x, y, z, table):
    rows = ((x >> i & 1) << 2 | (y >> i & 1) << 1 | z >> i & 1 for i in range(32))
    return sum((table >> row & 1) << i for i, row in enumerate(rows))


def prmt(x, y, selectors):
    picks = [selectors >> 4 * i & 15 for i in range(4)]
    assert all((pick < 8).all() for pick in picks)  # the fourth bit would replicate a sign
    return sum(((x | y << 32) >> 8 * pick & 255) << 8 * i for i, pick in enumerate(picks))


def floats(words, dtype):
    return words.int().view(-1, 1).view(dtype).double()


def evaluate(ptx, dtype, low, high):
    """Registers are int64 tensors that hold 32 bits."""
    registers = {"$1": low, "$2": high}
    for line in ptx.strip("{ ;}").split("; ")[1:]:
        opcode, target, *names = line.replace(",", "").split()
        inputs = [registers[n] if n in registers else torch.tensor(int(n, 0)) for n in names]
        if opcode == f"fma.rn.{'bf16' if dtype == torch.bfloat16 else 'f16'}x2":
            x, y, z = (floats(each, dtype) for each in inputs)
            result = (x * y + z).to(dtype).view(torch.int32).flatten().long()
        else:
            result = (BIT_OPS | {"lop3": lop3, "prmt": prmt})[opcode.removesuffix(".b32")](*inputs)
        registers[target] = result & 0xFFFFFFFF
    return floats(registers["$0"], dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", [s for s in BLOCK_SCHEMES if s.bits < 8], ids=name)
def test_two_codes_become_their_values(scheme, dtype):
    low, high = torch.randint(1 << 32, (2, 1000), generator=torch.Generator().manual_seed(0))
    halves = torch.tensor([0, 16])
    for nibble in range(4):
        codes = low[:, None] >> halves + 4 * nibble & 15
        codes += (high[:, None] >> halves + 2 * nibble) % (1 << scheme.bits - 4) * 16
        expected = codes - (1 << scheme.bits - 1)
        if scheme.code in TABLES:
            expected = torch.tensor(TABLES[scheme.code])[codes]
        ptx = two_values(scheme, nibble, dtype == torch.bfloat16)
        assert evaluate(ptx, dtype, low, high).equal(expected.double())
