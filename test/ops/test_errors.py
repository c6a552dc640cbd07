"""Bad calls: the message names the operator, the cause and the numbers, and nothing changes."""

import re

import pytest
import torch
from support import F, T, assert_same, twin
from torch import ones, tensor

import torchmask as tm


def mask(*shape):
    return ones(shape, dtype=torch.bool)


def bad(function, *args, says, error=RuntimeError, name=None, **options):
    message = f"^{name or function.__name__}: .*{re.escape(says)}"
    return pytest.param(function, args, options, error, message, id=f"{function.__name__}: {says}")


def bad_image(*args, **options):
    return bad(tm.normalize, *args, **options)


IMAGE = ones(3, 2, 2)
HALVES = ones(2, dtype=torch.float16)
FLOAT8 = ones(2).to(torch.float8_e5m2)
OVERFLOW = "cannot be converted to type Half without overflow"
ZERO_STD = {"error": ValueError, "says": "is zero in the output dtype"}

# These need no data, so the Meta kernels reject them too.
BAD_ARGUMENTS = [
    bad(tm.masked_scatter, ones(3), mask(2), ones(3), says="shapes [3] and [2] do not broadcast"),
    bad(tm.masked_scatter, ones(2), mask(2), HALVES, says="dtype Float, but source has Half"),
    bad(tm.masked_scatter_, ones(3), mask(2, 3), ones(6), says="[2, 3] does not broadcast to"),
    bad(tm.masked_fill, ones(3), mask(2), 0, says="shapes [3] and [2] do not broadcast"),
    bad(tm.masked_fill, ones(2), mask(2), ones(1), says="0-dim tensor, but has 1 dimensions"),
    bad(tm.masked_fill, HALVES, tensor([T, F]), -1e9, says=OVERFLOW),
    bad(tm.masked_fill, ones(2).byte(), mask(2), 256, says="256 cannot be converted to type Byte"),
    bad(tm.masked_fill_, HALVES, tensor([F, F]), 1e5, says=OVERFLOW),
    bad(tm.masked_fill_, ones(1), mask(3), 0, says="[3] does not broadcast to self of shape [1]"),
    bad(tm.masked_fill_, ones(2).expand(2, 2), torch.eye(2).bool(), 0, says="share memory"),
    bad(tm.where, mask(2), ones(2), ones(3), says="shapes [2] and [3] do not broadcast"),
    bad(tm.where, mask(2), HALVES, -1e9, says=OVERFLOW),
    bad(tm.where, ones(2), 1, 0, says="condition must be a bool tensor, but its dtype is Float"),
    bad(tm.pack, ones(2, 3), mask(3), 3, says="shape [3] must match the leading dimensions"),
    bad(tm.pack, ones(2, 3), mask(2, 1), 3, says="[2, 1] must match the leading dimensions"),
    bad(tm.pack, ones(2), mask(2, 1), 3, says="of self, of shape [2]"),
    bad(tm.pack, ones(2), mask(2), -1, says="size must not be negative, but is -1"),
    bad(tm.pack, ones(2), mask(2), 2, check="most", says='"exact" or "none", but is "most"'),
    bad(tm.pack, HALVES, mask(2), 2, fill=1e9, says=OVERFLOW),
    bad(tm.unpack, ones(2, 3), mask(2), ones(2, 1), says="shape [3], but a row of rows has [1]"),
    bad(tm.unpack, ones(2), mask(2), tensor(1.0), says="rows must have at least one dimension"),
    bad(tm.unpack, ones(2), mask(2), ones(2), check="", says="check must be"),
    bad(tm.unpack_, ones(2), mask(2), HALVES, says="dtype Float, but rows has Half"),
    bad(tm.unpack_, ones(2, 3), mask(3), ones(3), says="must match the leading dimensions"),
    bad(tm.unpack_, FLOAT8, mask(2), FLOAT8, accumulate=True, says="cannot accumulate in dtype"),
    bad(tm.mask_indices, mask(2), -3, says="size must not be negative, but is -3"),
    bad(tm.bool_add, mask(2), mask(3), says="shapes [2] and [3] do not broadcast"),
    bad(tm.bool_mul, mask(2), ones(2), says="expected a bool tensor, but got dtype Float"),
    bad(tm.bool_sum, mask(2), 1, says="dim 1 is out of range"),
    bad(tm.bool_any, mask(2, 2), (0, -2), says="dim -2 appears more than once"),
    bad(tm.bool_min, mask(0), says="cannot reduce dimension 0, which has size 0"),
    bad(tm.bool_max, mask(2, 0), 1, says="cannot reduce dimension 1, which has size 0"),
    bad(tm.masked_sum, ones(3), mask(2, 3), says="[2, 3] does not broadcast to self of shape [3]"),
    bad(tm.masked_sum, ones(2).cfloat(), mask(2), says="dtype ComplexFloat is not supported"),
    bad(tm.masked_sum, ones(2).to(torch.uint64), mask(2), says="dtype UInt64 is not supported"),
    bad(tm.masked_mean, ones(2).long(), mask(2), says="dtype Long is not supported"),
    bad(tm.masked_amax, ones(2), mask(2), -2, says="dim -2 is out of range"),
    bad(tm.masked_amax, FLOAT8, mask(2), says="dtype Float8_e5m2 is not supported"),
    bad(tm.masked_amin, HALVES, mask(2), empty=1e9, says=OVERFLOW),
    bad_image(IMAGE.long(), [0], [1], error=TypeError, says="should be a float tensor"),
    bad_image(IMAGE.byte(), [0], [1], error=TypeError, says="a uint8 or uint16 image needs dtype="),
    bad_image(IMAGE, [0], [1], dtype=torch.int32, error=TypeError, says="would be Int"),
    bad_image(IMAGE, [0], [1], True, dtype=torch.half, error=TypeError, says="cannot turn"),
    bad_image(IMAGE, [0], [1], True, memory_format=torch.channels_last, says="change layout"),
    bad_image(IMAGE, [0], [1], memory_format=torch.channels_last_3d, says="memory_format must"),
    bad_image([[[1.0]]], [0], [1], error=TypeError, says="should be a Tensor, but is list"),
    bad_image(ones(2, 2), [0], [1], error=ValueError, says="[..., C, H, W], but got [2, 2]"),
    bad_image(IMAGE[:1], [0, 0, 0], [1], says="mean has 3 values, but the image has 1 channels"),
    bad_image(IMAGE, [0], ones(2), says="std has 2 values, but the image has 3 channels"),
    bad_image(IMAGE, [], [1], says="mean has 0 values"),
    bad_image(IMAGE, ones(3, 2), [1], says="shape [3, 2, 2], but has shape [3, 2]"),
    bad_image(IMAGE, ones(3).cfloat(), [1], says="mean must be real"),
    bad_image(IMAGE, [0], [1, 1, -0.0], error=ValueError, says="std[2] = -0 is zero"),
    bad_image(IMAGE, [0], [1e-60], **ZERO_STD),
    bad_image(IMAGE[:, :0], [0], [0], **ZERO_STD),
    bad_image(IMAGE.half(), [0], [1e-8], **ZERO_STD),
    bad_image(IMAGE.half(), [0], [1e-8], True, name="normalize_", **ZERO_STD),
    bad_image(IMAGE.byte(), [0], [1e-8], dtype=torch.half, **ZERO_STD),
    bad(tm.normalize_, IMAGE.byte(), [0], [1], error=TypeError, says="out of place"),
]

# On CUDA these are device-side asserts, or depend on where the value is.
BAD_DATA = [
    bad(tm.masked_scatter, ones(3, 3), tensor([[F, T, T]]), ones(3), says="selects 6 elements"),
    bad(tm.masked_scatter, ones(2), mask(2), ones(0), says="2 elements, but source has 0"),
    bad(tm.masked_scatter_, torch.zeros(4), tensor([T, T, F, T]), ones(2), says="source has 2"),
    bad(tm.masked_scatter_, torch.zeros(10**6), mask(10**6), ones(10**6 - 1), says="has 999999"),
    bad(tm.masked_scatter_, torch.zeros(4, 50), mask(4, 1), ones(199), says="selects 200"),
    bad(tm.masked_fill_, HALVES, mask(2), tensor(1e9), says=OVERFLOW),
    bad(tm.pack, ones(5, 2), mask(5), 4, says="mask selects 5 rows, but size is 4"),
    bad(tm.pack, ones(5, 0), mask(5), 4, says="mask selects 5 rows, but size is 4"),
    bad(tm.pack, ones(5), mask(5), 4, check="exact", says='size is 4 and check is "exact"'),
    bad(tm.pack, ones(5), mask(5), 6, check="exact", says='size is 6 and check is "exact"'),
    bad(tm.unpack, ones(580, 2), mask(580), ones(576, 2), says="580 rows, but rows has 576"),
    bad(tm.unpack_, torch.zeros(3), mask(3), ones(2), accumulate=True, says="rows has 2"),
    bad(tm.unpack_, torch.zeros(3), mask(3), ones(4), check="exact", says="rows has 4 and"),
    bad(tm.mask_indices, mask(2, 3), 5, says="mask selects 6 positions, but size is 5"),
    bad(tm.mask_indices, mask(0), 1, check="exact", says="mask selects 0 positions"),
    bad_image(IMAGE, [0], tensor([0.0]), **ZERO_STD),
    bad_image(IMAGE, [0.5], tensor([2.0, 2.0, 0.0]), True, name="normalize_", **ZERO_STD),
    bad_image(IMAGE.half(), [0], tensor([1e-8]), **ZERO_STD),
]

FIELDS = ("function", "args", "options", "error", "message")


def assert_refused(device, function, args, options, error, message):
    copies = [twin(arg, device) for arg in args]
    with pytest.raises(error, match=message):
        function(*copies, **options)
    for copy, original in zip(copies, args, strict=True):
        if torch.is_tensor(copy) and not copy.is_meta:
            assert_same(copy, original)


@pytest.mark.parametrize(FIELDS, BAD_ARGUMENTS)
def test_bad_arguments(device, function, args, options, error, message):
    for place in (device, "meta"):
        assert_refused(place, function, args, options, error, message)


@pytest.mark.parametrize(FIELDS, BAD_DATA)
def test_bad_data(function, args, options, error, message):
    assert_refused("cpu", function, args, options, error, message)


def test_masked_select_needs_shapes_that_broadcast(device):
    message = re.escape("masked_select: shapes [3] and [2] do not broadcast")
    assert_refused(device, tm.masked_select, (ones(3), mask(2)), {}, RuntimeError, message)


def test_too_many_dimensions(device):
    many = tensor(True, device=device).expand([2] * 33)
    with pytest.raises(RuntimeError, match="at most 32 dimensions may have a size other than 1"):
        tm.bool_any(many)
    assert tm.bool_sum(many[0, None]).item() == 2**32


def test_tensors_on_two_devices(device):
    elsewhere = ones(2, device="meta" if device == "cpu" else device)
    with pytest.raises(RuntimeError, match=r"masked_scatter: .*same device, but mask is on cpu"):
        tm.masked_scatter(elsewhere, mask(2), elsewhere)
