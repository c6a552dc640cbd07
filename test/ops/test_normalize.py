"""normalize against torchvision and against its formula, bit for bit."""

import math

import pytest
import strategies as some
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    FLOATS,
    assert_equal,
    assert_same,
    assert_writes,
    describe,
    plain,
    run,
    run_with_meta,
    thread_count,
)

import torchmask

vision = pytest.importorskip("torchvision.transforms.v2.functional", reason="needs torchvision")

FORMATS = [torch.contiguous_format, torch.channels_last]
CHANNELS = [1, 2, 3, 4, 5, 8, 19, 700]


def statistics(channels):
    return torch.rand(channels).double().tolist(), (torch.rand(channels).double() + 0.1).tolist()


def round_once(values, dtype):
    """torch goes from float64 to a half type by way of float32. Rounding to odd makes that safe."""
    if values.dtype != torch.float64 or dtype.itemsize > 2:
        return values.to(dtype)
    near = values.float()
    truncated = near.view(torch.int32) - (near.abs() > values.abs()).int()
    return (truncated | (near != values)).view(torch.float32).to(dtype)


def formula(image, mean, std, scale, dtype):
    compute = torch.float64 if torch.float64 in (image.dtype, dtype) else torch.float32
    mean, std = (torch.as_tensor(each, dtype=compute).reshape(-1, 1, 1) for each in (mean, std))
    return round_once((plain(image).to(compute) * scale - mean) / std, dtype)


@st.composite
def channel_values(draw, channels):
    generator = torch.Generator().manual_seed(draw(some.seeds))
    length = 1 if draw(some.rarely(4)) else channels
    values = torch.rand(length, 2, generator=generator, dtype=torch.float64)[:, 0] + 0.1
    forms = [values.tolist(), tuple(values.tolist()), values, values.float(), values[:, None, None]]
    return forms[draw(st.integers(0, len(forms) - 1))]


@pytest.mark.parametrize("in_place", [False, True])
@given(data=st.data(), shape=some.shapes(min_dims=3), threads=some.thread_counts)
def test_the_formula(device, in_place, data, shape, threads):
    source = data.draw(st.sampled_from(FLOATS if in_place else [*FLOATS, *[torch.uint8] * 3]))
    image = data.draw(some.tensors(shape, source, some.pixels, writable=in_place))
    mean, std = (data.draw(channel_values(shape[-3])) for _ in range(2))
    scale = data.draw(st.sampled_from([1.0, 1 / 255, -0.3]))
    dtype = source if in_place else data.draw(st.sampled_from(FLOATS))
    expected = formula(image, mean, std, scale, dtype)
    with thread_count(threads):
        if in_place:
            assert_writes(expected, torchmask.normalize_, device, image, mean, std, scale=scale)
            return
        layout = data.draw(st.sampled_from([None, *FORMATS]))
        options = {"scale": scale, "dtype": dtype, "memory_format": layout}
        result = run_with_meta(torchmask.normalize, device, image, mean, std, **options)
    assert_same(result, expected)
    if layout is not None:
        assert (result.movedim(-3, -1) if layout == torch.channels_last else result).is_contiguous()


@pytest.mark.parametrize("layout", FORMATS, ids=str)
@pytest.mark.parametrize("channels", CHANNELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_floats_equal_torchvision(device, dtype, channels, layout):
    image = torch.rand(2, channels, 13, 29, dtype=dtype).contiguous(memory_format=layout)
    mean, std = statistics(channels)
    expected = vision.normalize(image, mean, std)
    result = run(torchmask.normalize, device, image, mean, std)
    assert_same(result, expected)
    assert describe(result) == describe(image)
    assert_writes(expected, torchmask.normalize, device, image, mean, std, inplace=True)


@pytest.mark.parametrize("target", FORMATS, ids=str)
@pytest.mark.parametrize("source", FORMATS, ids=str)
@pytest.mark.parametrize("channels", CHANNELS)
def test_uint8_ingest_equals_torchvision(device, channels, source, target):
    shape = (2, channels, 101, 113) if channels < 8 else (2, channels, 13, 29)
    image = torch.randint(256, shape, dtype=torch.uint8).contiguous(memory_format=source)
    mean, std = statistics(channels)
    expected = vision.normalize(vision.to_dtype(image, torch.float32, scale=True), mean, std)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        options = {"scale": 1 / 255, "dtype": dtype, "memory_format": target}
        result = run(torchmask.normalize, device, image, mean, std, **options)
        assert_same(result, expected.to(dtype))
        assert result.is_contiguous(memory_format=target)


VIEWS_OF_PIXELS = {
    "alpha dropped": lambda x: x[:, :3],
    "one channel": lambda x: x[:, 3:],
    "cropped": lambda x: x[..., 2:-3, 5:-7],
    "every other row": lambda x: x[..., ::2, :],
    "grey as colour": lambda x: x[:, :1].expand(-1, 3, -1, -1),
}


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("view", VIEWS_OF_PIXELS)
def test_uint8_ingest_of_a_view_of_rgba_pixels(device, view, shared):
    pixels = torch.randint(256, (2, 150, 131, 4), dtype=torch.uint8).permute(0, 3, 1, 2)
    image = VIEWS_OF_PIXELS[view](pixels)
    mean, std = statistics(1 if shared else image.shape[1])
    options = {"dtype": torch.float32, "memory_format": torch.contiguous_format}
    result = run(torchmask.normalize, device, image, mean, std, **options)
    assert_same(result, vision.normalize(image.float(), mean, std))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("std", [1.0, 3.0, 1e-3, 5e3])
def test_every_half_value_including_subnormals_and_overflow(device, dtype, std):
    image = torch.arange(2**16).to(torch.int16).view(dtype).view(1, 256, 256)
    result = run(torchmask.normalize, device, image, [0.0], [std])
    assert_equal(result, formula(image, [0.0], [std], 1.0, dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_float64_is_rounded_only_once(device, dtype):
    step = torch.finfo(dtype).eps
    image = torch.full((1, 1, 40), 1 + step / 2 + 2**-40, dtype=torch.float64)
    result = run(torchmask.normalize, device, image, [0.0], [1.0], dtype=dtype)
    assert result.flatten().tolist() == [1 + step] * 40


def test_special_values(device):
    values = [math.nan, math.inf, -math.inf, -0.0, 1e-42, 3e38, 0.5]
    image, mean, std = torch.tensor(values * 9).expand(3, 1, -1), [0, 0.5, 0], [0.5, -2, math.inf]
    assert_equal(
        run(torchmask.normalize, device, image, mean, std), vision.normalize(image, mean, std)
    )


@pytest.mark.parametrize("channels", [3, 700])
def test_statistics_on_the_cpu_suit_any_device(device, channels):
    image, (mean, std) = torch.rand(channels, 4, 5), statistics(channels)
    on_cpu = {"mean": torch.tensor(mean), "std": torch.tensor(std)}
    assert_same(
        run(torchmask.normalize, device, image, **on_cpu), vision.normalize(image, mean, std)
    )


def test_a_single_number_serves_every_channel(device):
    image = torch.rand(3, 4, 5)
    expected = vision.normalize(image, [0.5], [0.3])
    assert_same(run(torchmask.normalize, device, image, 0.5, 0.3), expected)
    as_tensors = torch.tensor(0.5), torch.tensor(0.3)
    assert_same(run(torchmask.normalize, device, image, *as_tensors), expected)


def test_the_std_need_only_survive_in_the_output_dtype(device):
    image = torch.ones(1, 2, 2, dtype=torch.float16)
    result = run(torchmask.normalize, device, image, [0.0], [1e-8], dtype=torch.float32)
    assert_same(result, vision.normalize(image.float(), [0.0], [1e-8]))
