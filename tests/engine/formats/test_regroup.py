"""Cutting and joining quantised matrices changes no value."""

from itertools import combinations_with_replacement, product

import pytest
import torch

from shardstep.engine.formats.bits import to_signed
from shardstep.engine.formats.regroup import join, reorder, take_inputs, to_floats
from shardstep.engine.kernels.quantized import Quantized

CODES, DEPTH = ("int4", "int8", "e2m1", "e4m3"), 27


def make_matrix(code, group_size, is_bare=False):
    generator = torch.Generator().manual_seed(group_size)
    length, shape = -(-DEPTH // 2) if code in ("int4", "e2m1") else DEPTH, (5, -(-DEPTH // group_size))
    codes = torch.randint(256, (5, length), generator=generator, dtype=torch.uint8)
    has_zeros = code.startswith("int") and not is_bare
    return Quantized(
        code,
        codes & 0xFE if code == "e4m3" else codes,  # No NaN.
        DEPTH,
        group_size,
        torch.rand(shape, generator=generator).to(torch.bfloat16 if is_bare else torch.float16),
        torch.randint(-8, 8, shape, generator=generator, dtype=torch.int8) if has_zeros else None,
        None if is_bare else torch.rand(5, generator=generator),
    )


@pytest.mark.parametrize(("code", "group_size"), [*product(CODES, (6, 16, DEPTH, 128))])
def test_a_cut_at_any_inputs_keeps_the_values(code, group_size):
    matrix = make_matrix(code, group_size)
    for start, stop in combinations_with_replacement((0, 1, 4, 6, 11, 12, 16, 26, DEPTH), 2):
        cut = take_inputs(matrix, range(start, stop))
        assert torch.equal(cut.expand(), matrix.expand()[:, start:stop])
        assert cut.scales.shape == (5, -(-cut.depth // cut.group_size))
        assert start % group_size or cut.group_size == group_size


@pytest.mark.parametrize(("first", "second"), [*product(CODES, CODES)])
@pytest.mark.parametrize("sizes", [(6, 6), (6, 16), (DEPTH, 8), (DEPTH, 128)])
def test_parts_are_joined_with_their_values_and_stay_small_if_one_code_holds_both(first, second, sizes):
    parts = [make_matrix(first, sizes[0]), make_matrix(second, sizes[1], is_bare=True)]
    joined = join(parts)
    assert torch.equal(to_floats(joined), torch.cat([part.expand() for part in parts]))
    assert isinstance(joined, Quantized) == (first[0] == second[0])


@pytest.mark.parametrize("code", CODES)
def test_reordering_moves_each_code_to_its_group(code):
    matrix, order = make_matrix(code, DEPTH), torch.arange(DEPTH) * 5 % DEPTH
    assert torch.equal(reorder(matrix, order).expand(), matrix.expand()[:, order])


def test_parts_in_different_orders_are_joined_as_floats():
    matrix, order = make_matrix("int4", 9), torch.arange(DEPTH).roll(1)
    rolled = reorder(matrix, order)
    assert torch.equal(join([rolled, rolled]).order, order)
    assert torch.equal(join([matrix, rolled])[5:, order], rolled.expand())


def test_packed_fields_come_lowest_first():
    words = torch.tensor([[0x7F80F018]], dtype=torch.int32)
    assert to_signed(words, 4).tolist() == [[0, -7, -8, 7, -8, 0, 7, -1]]
    assert to_signed(words, 8).tolist() == [[-104, 112, 0, -1]]
