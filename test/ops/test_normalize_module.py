"""The Normalize module."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from support import assert_same, run, with_torchscript
from torch import nn

import torchmask

transforms = pytest.importorskip("torchvision.transforms", reason="needs torchvision")
v2 = pytest.importorskip("torchvision.transforms.v2")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
SAVED = Path(__file__).parents[1] / "integration/saved"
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
    assert type(result) is tv_tensors.Image
    assert_same(result, stock_ingest(image[0]))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("kind", [tv_tensors.Image, tv_tensors.Video])
def test_the_function_keeps_the_type(kind, inplace):
    given = kind(torch.rand(2, 3, 4, 5))
    expected = v2.functional.normalize(given, MEAN, STD)
    result = torchmask.normalize(given, MEAN, STD, inplace)
    assert type(result) is kind
    assert (result is given) == inplace
    assert_same(result, expected)


def samples():
    plain, other = torch.rand(2, 3, 4, 4)
    image, video = tv_tensors.Image(plain + 1), tv_tensors.Video(other[None])
    mask = tv_tensors.Mask(torch.ones(4, 4))
    boxes = tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYXY", canvas_size=(4, 4))
    yield image, mask
    yield (mask,)
    yield plain, other, "label"
    yield plain, image
    yield ({"boxes": boxes, "frames": [video, (image, None)], "weights": plain, "id": 7},)
    yield ([mask, 3, plain, other],)


@pytest.mark.parametrize("sample", list(samples()))
def test_a_sample_follows_the_rule_of_v2(sample):
    results = (module(MEAN, STD)(*sample) for module in (torchmask.Normalize, v2.Normalize))
    (ours, structure), (theirs, their_structure) = map(torch.utils._pytree.tree_flatten, results)
    assert structure == their_structure
    for own, expected in zip(ours, theirs, strict=True):
        assert type(own) is type(expected)
        assert own is expected or torch.equal(own, expected)


def test_a_sample_that_has_no_tensor_for_an_image_is_an_error(image):
    module = torchmask.Normalize(MEAN, STD)
    with pytest.raises(TypeError, match="is a PIL image"):
        module(v2.ToPILImage()(image[0]), torch.ones(3, 1, 1))
    with pytest.raises(TypeError, match="should be a Tensor, but is ndarray"):
        module(image.numpy())


SHAPES = [(3, 4, 5), (2, 1, 1, 1), (1, 3, 1, 1), (4, 5), (1, 5), (2, 3, 4, 5), (3,), (3, 1, 1)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    "way",
    ["function", "in place", "lists", pytest.param("script", marks=with_torchscript), "compile"],
)
def test_any_mean_and_std_that_broadcast(device, shape, way):
    image, mean, std = torch.rand(2, 3, 4, 5), torch.rand(shape), torch.rand(shape) + 0.1

    def ours(std):
        given = image.to(device, copy=True)
        if way == "lists":
            return torchmask.normalize(given, mean.tolist(), std.tolist())
        if way in ("function", "in place"):
            result = torchmask.normalize(given, mean, std.to(device), way == "in place")
            assert (result is given) == (way == "in place")
            return result
        module = torchmask.Normalize(mean, std).to(device)
        if way == "script":
            return torch.jit.script(module)(given)
        torch.compiler.reset()
        return torch.compile(module, fullgraph=True, backend="aot_eager")(given)

    assert_same(ours(std), transforms.functional.normalize(image, mean, std))
    if device == "cpu":
        std.view(-1)[-1] = 0
        with pytest.raises(RuntimeError if way == "script" else ValueError, match=r"std.* is zero"):
            ours(std)


@pytest.mark.parametrize("shape", SHAPES[:2], ids=str)
def test_options_and_gradients_with_such_a_mean(shape):
    pixels = torch.randint(256, (2, 3, 4, 5), dtype=torch.uint8)
    mean, std = (torch.rand(shape, dtype=torch.float64).add(1).requires_grad_() for _ in range(2))
    options = {"scale": 0.5, "dtype": torch.half, "memory_format": torch.channels_last}
    result = torchmask.normalize(pixels, mean, std, **options)
    assert result.is_contiguous(memory_format=torch.channels_last)
    assert_same(result, ((pixels * 0.5 - mean.float()) / std.float()).half())
    assert torch.autograd.gradcheck(
        torchmask.normalize, (pixels.double().requires_grad_(), mean, std)
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_uint16(device, layout):
    image = torch.randint(65536, (2, 3, 9, 11)).to(torch.uint16, memory_format=layout)
    module = torchmask.Normalize(MEAN, STD, scale=1 / 65535, dtype=torch.float32)
    assert_same(run(module, device, image), stock_ingest(image))
    with pytest.raises(TypeError, match="uint16 image needs dtype="):
        torchmask.normalize(image, MEAN, STD)


@with_torchscript
def test_it_is_scripted_with_every_option(image):
    model = nn.Sequential(
        torchmask.Normalize(MEAN, STD, **INGEST, memory_format=torch.channels_last)
    )
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    result = torch.jit.load(io.BytesIO(file.getvalue()))(image)
    assert_same(result, stock_ingest(image))
    assert result.is_contiguous(memory_format=torch.channels_last)
    floats = image / 255
    expected = v2.Normalize(MEAN, STD)(floats)
    assert_same(torch.jit.script(torchmask.normalize)(floats, MEAN, STD), expected)
    torch.jit.script(torchmask.Normalize(MEAN, STD, inplace=True))(floats)
    assert_same(floats, expected)


@pytest.mark.parametrize("start", ["plain", "emptied", "meta", "meta, assigned", "pickled"])
def test_a_checkpoint_from_torchvisions_module_loads(start):
    stock = nn.Sequential(v2.Normalize(MEAN, STD), nn.Conv2d(3, 1, 1))
    with torch.device("meta" if "meta" in start else "cpu"):
        model = nn.Sequential(torchmask.Normalize(MEAN, STD), nn.Conv2d(3, 1, 1))
    if start in ("emptied", "meta"):
        model.to_empty(device="cpu")
    if start in ("emptied", "pickled"):
        model[0].mean.fill_(torch.nan)
        model = pickle.loads(pickle.dumps(model))
    saved = stock.state_dict()
    model.load_state_dict(saved, assign="assigned" in start)
    image = torch.rand(3, 4, 4)
    assert_same(model(image), stock(image))
    assert set(model.state_dict()) - set(saved) == {"0.mean", "0.std"}


def test_to_empty_gives_a_meta_module_its_values(image):
    with torch.device("meta"):
        module = torchmask.Normalize(MEAN, STD, **INGEST)
    assert_same(module.to_empty(device="cpu")(image), stock_ingest(image))


def test_one_entry_of_the_two_is_an_error():
    with pytest.raises(RuntimeError, match=r'Missing key.*"std"'):
        torchmask.Normalize(MEAN, STD).load_state_dict({"mean": torch.zeros(3)})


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


def test_a_state_dict_from_release_0_2_loads(image):
    model = nn.Sequential(torchmask.Normalize([0, 0, 0], [1, 1, 1], **INGEST))
    model.load_state_dict(torch.load(SAVED / "state-0.2.0.pt"))
    assert_same(model(image), stock_ingest(image))


def test_a_state_dict_from_release_0_1_loads(image):
    """Checkpoints outlive releases, so this one must never be edited."""
    saved = {
        "0.mean": torch.tensor([0.485, 0.456, 0.406], dtype=torch.float64),
        "0.std": torch.tensor([0.229, 0.224, 0.225], dtype=torch.float64),
    }
    model = nn.Sequential(torchmask.Normalize([0, 0, 0], [1, 1, 1], **INGEST))
    model.load_state_dict(saved, strict=True)
    assert_same(model(image), stock_ingest(image))


@pytest.mark.parametrize(("release", "functions"), [("0.1.0", 28), ("0.2.0", 42), ("0.3.0", 44)])
def test_pickles_from_each_release_load(image, release, functions):
    objects = pickle.loads((SAVED / f"objects-{release}.pickle").read_bytes())
    mean, std = torch.tensor([[0.4, 0.5, 0.6], [0.2, 0.3, 0.7]], dtype=torch.float64).view(
        2, 3, 1, 1
    )
    module = objects["module"]
    assert_same(module(image), (image.double() * 0.5 - mean) / std)
    module.to_empty(device="cpu").load_state_dict({})
    assert_same(module(image), (image.double() * 0.5 - mean) / std)
    assert len(objects["functions"]) == functions
    for name, function in objects["functions"].items():
        assert function is getattr(torchmask, name)
