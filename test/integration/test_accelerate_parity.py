"""accelerate() against stock PyTorch: the same results, strides, warnings and errors."""

import contextlib
import warnings

import pytest
import torch
from hypothesis import event, given, settings
from hypothesis import strategies as st
from opinfos import torchs_module
from torch.utils._pytree import tree_leaves

import torchmask

DTYPES = [torch.float32] * 6 + [
    *(torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.bool),
    *(torch.uint8, torch.int32, torch.int64, torch.uint16, torch.float8_e4m3fn),
]
NUMBERS = [0, 1, -1, True, 2.5, -0.0, 300, -1e9, 1e300, 2**63, 2**70, 1j, float("-inf")]
SIZES = st.sampled_from([2, 3, 2, 3, 1, 4, 1, 5, 2, 3, 0])
RARELY = st.sampled_from([False] * 9 + [True])


@st.composite
def makers(draw, shape, dtype):
    """A function that makes the same tensor, in the same odd layout, each time it is called."""
    order = draw(st.just(range(len(shape))) | st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 1, 1, 2, 0])) for _ in shape]
    strides, reach = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = reach * steps[dim]
        reach *= max(shape[dim] * steps[dim], 1)
    seed, with_gradient = draw(st.integers(0, 99)), draw(st.booleans())
    is_mask = dtype in (torch.bool, torch.uint8)

    def make(leaves):
        data = torch.randn(reach, generator=torch.Generator().manual_seed(seed))
        data = (data > 0 if is_mask else data * 9).to(dtype)
        tensor = data.as_strided(shape, strides)
        if with_gradient and (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1:
            leaves.append(data.requires_grad_())
            tensor = data.clone().as_strided(shape, strides)
        return tensor

    return make


@st.composite
def broadcastable(draw, shape):
    if draw(st.booleans()):
        return shape
    kept = shape[draw(st.integers(0, len(shape))) :]
    return [draw(st.sampled_from([size, size, size, 1, 1, 3])) for size in kept]


CALLS = {
    "masked_select": lambda x, mask, _: torch.masked_select(x, mask),
    "masked_scatter": lambda x, mask, value: x.masked_scatter(mask, value),
    "masked_scatter_": lambda x, mask, value: x.masked_scatter_(mask, value),
    "masked_fill": lambda x, mask, value: torch.masked_fill(x, mask, value),
    "masked_fill_": lambda x, mask, value: x.masked_fill_(mask, value),
    "where": lambda x, mask, value: torch.where(mask, x, value),
    "x[mask]": lambda x, mask, _: x[mask],
    "x[mask] = value": lambda x, mask, value: x.__setitem__(mask, value) or x,
}


@st.composite
def operands(draw, name):
    shape = draw(st.lists(SIZES, max_size=4))
    dtype = draw(st.sampled_from(DTYPES))
    leading = draw(st.integers(min(1, len(shape)), len(shape)))
    mask_shape = shape[:leading] if "[" in name else draw(broadcastable(shape))
    mask = draw(makers(mask_shape, torch.uint8 if draw(RARELY) else torch.bool))
    if "scatter" in name:
        value_shape = [draw(st.sampled_from([60, 60, 2])), 3]
    elif "fill" in name:
        value_shape = [1] if draw(RARELY) else []
    elif "[" in name:
        value_shape = draw(broadcastable([int(mask([]).sum()), *shape[leading:]]))
    else:
        value_shape = draw(broadcastable(shape))
    value = draw(makers(value_shape, draw(st.sampled_from([dtype] * 40 + DTYPES))))
    if "scatter" not in name and draw(st.sampled_from([False, False, True])):
        number = draw(st.sampled_from(NUMBERS))
        value = lambda _: number  # noqa: E731
    x = draw(makers(draw(broadcastable(shape)) if draw(RARELY) else shape, dtype))
    return (value, mask, x) if name == "where" and draw(RARELY) else (x, mask, value)


def outcome(call, operand_makers, context):
    """Everything that a caller can observe."""
    leaves = []
    arguments = [make(leaves) for make in operand_makers]
    strides = {}
    for place, each in enumerate(arguments):
        if getattr(each, "requires_grad", False):
            each.register_hook(lambda g, place=place: strides.update({place: g.stride()}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "where received a uint8")  # given once in a process
        try:
            with context:
                result = call(*arguments)
        except Exception as error:
            return {"error": (type(error), str(error))}
    seen = {
        "layout": (result.dtype, result.shape, result.stride(), result.requires_grad),
        "identity": (result is arguments[0], result._is_view()),
        "bits": result.detach().flatten().clone(memory_format=torch.contiguous_format),
        "warnings": [str(each.message) for each in caught],
    }
    seen["bits"] = seen["bits"].as_strided([result.numel()], [1]).view(torch.uint8).tolist()
    if result.requires_grad:
        seen["gradient strides"] = strides
        generator = torch.Generator().manual_seed(0)
        upstream = torch.randn(result.shape[::-1], generator=generator)
        upstream = upstream.to(result.dtype).permute(tuple(reversed(range(result.dim()))))
        try:
            gradients = torch.autograd.grad(result, leaves, upstream, allow_unused=True)
        except RuntimeError as error:  # PyTorch fills an expanded tensor, then fails here
            return {**seen, "error": str(error)}
        seen["gradients"] = [each if each is None else each.tolist() for each in gradients]
    return seen


@pytest.mark.parametrize("name", CALLS)
def test_a_caller_cannot_tell_the_difference(name):
    report = torchmask.accelerate()

    @settings(max_examples=max(250, settings().max_examples))
    @given(operands(name))
    def compare(operand_makers):
        before = report.served[name]
        ours = outcome(CALLS[name], operand_makers, report)
        event("served" if report.served[name] > before else "passed on")
        assert ours == outcome(CALLS[name], operand_makers, contextlib.nullcontext())

    compare()
    assert report.served[name] >= 25, str(report)
    assert report.passed


OPINFOS = ["where", "masked_select", "masked_scatter", "masked_fill", "__getitem__", "index_put"]
OPINFOS += ["masked.sum", "masked.softmax", "clamp"]  # these or their gradients call the above


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.int32, torch.complex64], ids=str
)
@pytest.mark.parametrize("name", OPINFOS)
def test_pytorchs_own_samples(name, dtype):
    info = opinfo(name)
    if dtype not in info.supported_dtypes("cpu"):
        dtype = torch.float64
    report = torchmask.accelerate()

    def observed(sample, context):
        tensors = [x for x in tree_leaves((sample.input, sample.args)) if torch.is_tensor(x)]
        leaves = [each for each in tensors if each.requires_grad]
        with context:
            results = [info(sample.input, *sample.args, **sample.kwargs)]
            if results[0].requires_grad:
                results += torch.autograd.grad(
                    results[0], leaves, results[0].detach(), allow_unused=True
                )
            if (
                info.inplace_variant
                and results[0].shape == sample.input.shape
                and results[0].dtype == dtype
            ):
                results.append(
                    info.inplace_variant(sample.input.clone(), *sample.args, **sample.kwargs)
                )
        return results

    differentiable = dtype in info.supported_backward_dtypes("cpu")
    with_gradients = info.sample_inputs("cpu", dtype, requires_grad=differentiable)
    for sample in (*with_gradients, *info.reference_inputs("cpu", dtype)):
        ours, theirs = (observed(sample, each) for each in (report, contextlib.nullcontext()))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True, check_stride=True)
    for wrong in info.error_inputs("cpu") if info.error_inputs_func else ():
        sample = wrong.sample_input
        with report, pytest.raises(wrong.error_type, match=wrong.error_regex):
            info(sample.input, *sample.args, **sample.kwargs)
    assert report.served or (not differentiable and name not in OPINFOS[:6]), str(report)


def opinfo(name):
    pytest.importorskip("expecttest")
    return next(each for each in torchs_module().op_db if each.name == name)
