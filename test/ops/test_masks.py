"""What counts as a mask, in every operator."""

import pytest
import torch
from catalogue import each_case, inputs
from support import assert_close, assert_same, run

import torchmask


def with_any_bytes(mask):
    return (mask * torch.randint(1, 256, mask.shape, dtype=torch.uint8)).view(torch.bool)


@each_case()
@pytest.mark.filterwarnings("error:.*uint8")
def test_a_bool_mask_gives_the_stock_result_and_no_warning(device, case):
    args = inputs(9, 70)
    assert_close(run(case.ours, device, *args, syncs=case.syncs), case.stock(*args))


@each_case(without="unmasked")
def test_any_non_zero_byte_is_true(device, case):
    x, y, mask = inputs(9, 70)
    result = run(case.ours, device, x, y, with_any_bytes(mask), syncs=case.syncs)
    assert_same(result, run(case.ours, device, x, y, mask, syncs=case.syncs))


def test_a_computed_bool_is_0_or_1(device):
    mask = torch.tensor([2, 0, 255, 1], dtype=torch.uint8).view(torch.bool)

    def calls(mask):
        return (
            torchmask.bool_add(mask, mask),
            torchmask.bool_mul(mask, mask),
            torchmask.bool_any(mask[None], 0),
            torchmask.bool_min(mask[None], 0),
            torchmask.masked_amax(mask[None], mask, 0),
            torchmask.unpack(mask, mask, mask, accumulate=True),
        )

    assert_same(run(calls, device, mask), [torch.tensor([1, 0, 1, 1]).bool()] * 6)
    assert run(torchmask.bool_sum, device, mask).item() == 3
    assert run(torchmask.masked_sum, device, mask, mask).item() == 3


@each_case(without="unmasked bool tokens")
def test_a_uint8_mask_works_with_a_warning(device, case):
    x, y, mask = inputs()
    with pytest.warns(UserWarning, match=r"uint8 mask is deprecated.*\.bool\(\)"):
        result = run(case.ours, device, x, y, mask.byte(), syncs=case.syncs)
    assert_close(result, case.stock(x, y, mask))


@each_case(without="unmasked bool tokens")
@pytest.mark.filterwarnings("ignore:.*uint8 mask")
def test_a_uint8_value_above_1_is_an_error(case):
    x, y, mask = inputs()
    mask = mask.byte()
    mask[0, 0, 0] = 2
    with pytest.raises(RuntimeError, match=r"uint8 mask.*\b[12]\b"):
        case.ours(x, y, mask)


@pytest.mark.filterwarnings("ignore:.*uint8 mask")
@pytest.mark.parametrize("position", [0, 63, 64, 150_000, 300_006])
def test_a_bad_uint8_value_is_found_anywhere_before_any_write(position):
    x, mask = torch.zeros(300_007), torch.ones(300_007, dtype=torch.uint8)
    mask[position] = 255
    with pytest.raises(RuntimeError, match=r"masked_fill_: .*uint8 mask"):
        torchmask.masked_fill_(x, mask, 1)
    assert not x.any()


@pytest.mark.filterwarnings("ignore:.*uint8 mask")
def test_bytes_between_the_elements_of_a_uint8_mask_are_not_checked(device):
    mask = torch.tensor([1, 9, 0, 9] * 50, dtype=torch.uint8)[::2]
    assert run(torchmask.where, device, mask, 1, 0).tolist() == [1, 0] * 50


@each_case(without="unmasked tokens")
def test_another_dtype_is_an_error_that_suggests_bool(device, case):
    x, y, mask = inputs()
    wrong = [torch.float32, torch.int64, torch.int8] + [torch.uint8] * ("bool" in case.traits)
    for dtype in wrong:
        with pytest.raises(RuntimeError, match=r"^\w+: .*dtype.*\.bool\(\)"):
            run(case.ours, device, x, y, mask.to(dtype), syncs=case.syncs)
