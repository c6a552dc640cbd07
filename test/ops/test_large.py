"""Element counts and strides that do not fit 32 bits."""

import pytest
import torch
from support import F, T

import torchmask

PAST = 2**31 + 1000
MARKS = [5, 2**31 - 1, 2**31, PAST - 1]
too_many_to_emulate = pytest.mark.hardware("2^31 elements take too long to emulate")


@too_many_to_emulate
@pytest.mark.slow
def test_more_than_2_to_the_31_elements(device):
    x = torch.zeros(PAST, dtype=torch.uint8, device=device)
    for value, position in enumerate(MARKS, start=1):
        x[position] = value
    mask = x.view(torch.bool)  # one buffer serves as both, to halve the memory
    assert torchmask.mask_indices(mask, 5)[0].tolist() == [*MARKS, -1]
    assert torchmask.masked_select(x, mask).tolist() == [1, 2, 3, 4]
    assert torchmask.masked_sum(x, mask).item() == 10

    others = torchmask.bool_not(mask)
    assert torchmask.bool_sum(others).item() == PAST - 4
    target = others.view(torch.uint8)
    torchmask.masked_scatter_(target, mask, torch.tensor([6, 7, 8, 9], device=device).byte())
    assert [target[position].item() for position in MARKS] == [6, 7, 8, 9]
    assert target[MARKS[2] + 1 : MARKS[3]].eq(1).all()


@too_many_to_emulate
@pytest.mark.slow
def test_more_than_2_to_the_31_selected(device):
    x = torch.tensor([1, 2], dtype=torch.uint8, device=device)[:, None].expand(2, PAST // 2)
    rows, count = torchmask.pack(x, torch.tensor(True, device=device).expand(x.shape))
    assert (len(rows), count.item()) == (PAST, PAST)
    assert rows[PAST // 2 - 1 : PAST // 2 + 1].tolist() == [1, 2]
    assert rows[-2000:].eq(2).all()


def test_a_stride_above_2_to_the_31(device):
    """Only two pages of each buffer are ever touched."""
    x = torch.empty(PAST + 1, dtype=torch.float16, device=device)[::PAST]
    mask = torch.empty(PAST + 1, dtype=torch.bool, device=device)[::PAST]
    x[0], x[1], mask[0], mask[1] = 3, 4, False, True
    source = torch.tensor([9.0], dtype=x.dtype, device=device)

    assert torchmask.masked_select(x, mask).tolist() == [4]
    assert torchmask.pack(x[None], mask[1:], 1)[0].tolist() == [[3, 4]]
    assert torchmask.where(mask, x, 0).tolist() == [0, 4]
    assert torchmask.bool_not(mask).tolist() == [T, F]
    assert torchmask.bool_sum(mask).item() == 1
    assert torchmask.masked_mean(x, mask).item() == 4
    assert torchmask.masked_scatter_(x, mask, source).tolist() == [3, 9]
    assert torchmask.masked_fill_(x, mask, 7).tolist() == [3, 7]
    assert torchmask.normalize_(x[:, None, None], [1, 3], [2]).flatten().tolist() == [1, 2]
