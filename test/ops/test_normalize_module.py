"""The Normalize module."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from support import assert_same, run
from torch import nn

import torchmask

transforms = pytest.importorskip("torchvision.transforms", reason="needs torchvision")
v2 = pytest.importorskip("torchvision.transforms.v2")

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
INGEST = {"scale": 1 / 255, "dtype": torch.float32}


@pytest.fixture
def image():
    return torch.randint(256, (2, 3, 9, 11), dtype=torch.uint8)


def stock_ingest(image):
    return v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])(image)


@pytest.mark.parametrize("compose", [transforms.Compose, v2.Compose, lambda s: nn.Sequential(*s)])
def test_in_a_pipeline(device, image, compose):
    module = torchmask.Normalize(MEAN, STD, **INGEST).to(device)
    result = run(compose([v2.CenterCrop(5), module]), device, image)
    assert_same(result, stock_ingest(v2.CenterCrop(5)(image)))


def test_on_a_torchvision_image(image):
    result = v2.Compose([v2.ToImage(), torchmask.Normalize(MEAN, STD, **INGEST)])(image[0])
    assert_same(result, stock_ingest(image[0]))


def test_in_place(device):
    image = torch.rand(3, 4, 5)
    target = image.to(device, copy=True)
    assert torchmask.Normalize(MEAN, STD, inplace=True)(target) is target
    assert_same(target, v2.Normalize(MEAN, STD)(image))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_keeps_every_option(image, duplicate):
    module = torchmask.Normalize(MEAN, STD, **INGEST, memory_format=torch.channels_last)
    result = duplicate(module)(image)
    assert_same(result, stock_ingest(image))
    assert result.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_the_statistics_follow_the_device_but_are_never_rounded(device, image, dtype):
    model = nn.Sequential(torchmask.Normalize(MEAN, STD, **INGEST)).to(device, dtype)
    assert [buffer.device.type for buffer in model.buffers()] == [device, device]
    assert_same(run(model, device, image), stock_ingest(image))


def test_on_the_meta_device(image):
    module = torchmask.Normalize(MEAN, STD, **INGEST).to("meta")
    assert module.mean.is_meta
    assert module(image.to("meta")).shape == image.shape
    assert repr(module).startswith("Normalize(mean=")


def test_it_owns_its_statistics():
    mean = torch.tensor(MEAN, dtype=torch.float64, requires_grad=True)
    module = torchmask.Normalize(mean, STD)
    mean.detach().zero_()
    assert not module.mean.requires_grad
    assert repr(module) == f"Normalize(mean={MEAN}, std={STD}, inplace=False, scale=1.0)"


def test_a_state_dict_from_release_0_1_loads(image):
    """Checkpoints outlive releases, so this one must never be edited."""
    saved = {
        "0.mean": torch.tensor([0.485, 0.456, 0.406], dtype=torch.float64),
        "0.std": torch.tensor([0.229, 0.224, 0.225], dtype=torch.float64),
    }
    model = nn.Sequential(torchmask.Normalize([0, 0, 0], [1, 1, 1], **INGEST))
    model.load_state_dict(saved, strict=True)
    assert_same(model(image), stock_ingest(image))


def test_pickles_from_release_0_1_load(image):
    saved = Path(__file__).parents[1] / "integration/saved/objects-0.1.0.pickle"
    objects = pickle.loads(saved.read_bytes())
    mean, std = torch.tensor([[0.4, 0.5, 0.6], [0.2, 0.3, 0.7]], dtype=torch.float64).view(
        2, 3, 1, 1
    )
    assert_same(objects["module"](image), (image.double() * 0.5 - mean) / std)
    assert len(objects["functions"]) == 28
    for name, function in objects["functions"].items():
        assert function is getattr(torchmask, name)
