"""The operators as the dispatcher sees them."""

from pathlib import Path

import pytest
import torch
from support import describe, twin
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import torchmask

RELEASED = (Path(__file__).parent / "schemas.txt").read_text().splitlines()
SCHEMAS = {
    f"{schema.name.removeprefix('torchmask::')}.{schema.overload_name or 'default'}": schema
    for schema in torch._C._jit_get_all_schemas()
    if schema.name.startswith("torchmask::")
}
OPERATORS = sorted(set(SCHEMAS) - {"_kernel_set.default", "_warn.default"})


def overload(name):
    packet, variant = name.split(".")
    return getattr(getattr(torch.ops.torchmask, packet), variant)


def sample_arguments(name):
    """Values for the positional arguments of an operator, chosen by their names and types."""
    data = torch.randn(4, 5, 3).permute(2, 0, 1)
    mask = torch.rand(3, 4, 5) < 0.5
    tensors = {
        "self": mask if name.startswith("bool") else data,
        "other": mask[0].clone() if name.startswith("bool") else torch.randn(5),
        "tensor": data,
        "mask": mask[..., 0].clone() if "pack" in name else mask,
        "condition": mask,
        "source": torch.randn(70),
        "rows": torch.randn(12, 5),
        "value": torch.tensor(2.0),
        "mean": torch.rand(3),
        "std": torch.rand(3) + 1,
    }
    others = {"mean": [0.5], "std": [1.0, 2.0, 3.0], "dim": [1], "keepdim": False}
    others["size"] = None if "dynamic" in name else 60
    return [
        tensors[each.name] if str(each.type) == "Tensor" else others.get(each.name, 1.5)
        for each in SCHEMAS[name].arguments
        if not each.kwarg_only
    ]


def test_a_released_schema_never_changes():
    """Exported programs store them. Add lines to schemas.txt, but never edit or remove one."""
    assert {str(schema) for schema in SCHEMAS.values()} == set(RELEASED)


def test_every_public_operator_is_a_documented_function():
    public = {name.split(".")[0] for name in OPERATORS if not name.startswith("_")}
    assert public <= set(torchmask.__all__)
    reference = (Path(__file__).parents[1] / "docs" / "operators.md").read_text()
    for name in public:
        assert getattr(torchmask, name).__doc__
        assert f"`{name}(" in reference or f"`{name}`" in reference


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(device, name):
    args = [twin(arg, device) for arg in sample_arguments(name)]
    writes = SCHEMAS[name].is_mutable  # opcheck hands an operator leaves, which cannot be written
    for arg in args[1:] if writes else args:
        if torch.is_tensor(arg) and arg.is_floating_point():
            arg.requires_grad_()
    assert set(torch.library.opcheck(overload(name), args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", [name for name in OPERATORS if not name.startswith("_")])
def test_the_packet_finds_the_right_overload(name):
    args = sample_arguments(name)
    found = overload(name).overloadpacket(*(twin(arg, "cpu") for arg in args))
    torch.testing.assert_close(found, overload(name)(*args), equal_nan=True)


def test_only_sizes_that_depend_on_data_are_tagged():
    for tag in (torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe):
        assert [name for name in OPERATORS if tag in overload(name).tags] == [
            "_mask_indices_dynamic.default",
            "_pack_dynamic.default",
            "masked_select.default",
        ]


def test_fake_results_whose_size_depends_on_data():
    with FakeTensorMode(shape_env=ShapeEnv()):
        x, mask = torch.empty(4, 5, dtype=torch.float16), torch.empty(4, dtype=torch.bool)
        rows, count = torchmask.pack(x, mask)
        selected, indices = torchmask.masked_select(x, mask[:, None]), torchmask.mask_indices(mask)
        with pytest.raises(RuntimeError, match="must match the leading dimensions"):
            torchmask.pack(x.t(), mask)
        with pytest.raises(RuntimeError, match=r"^masked_select: .*\.bool\(\)"):
            torchmask.masked_select(x, x)
        with pytest.raises(RuntimeError, match="broadcast"):
            torchmask.masked_select(x, mask)
    assert describe(count) == describe(torch.tensor(0))
    results = [rows, selected, indices[0]]
    assert all(isinstance(each.shape[0], torch.SymInt) for each in results)
    rest = [(each.shape[1:], each.dtype) for each in results]
    assert rest == [((5,), torch.float16), ((), torch.float16), ((), torch.int64)]
