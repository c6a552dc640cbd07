"""A hook that does not fit the installed torch costs its own feature, and nothing else."""

import inspect

import pytest
import torch
from support import python
from torch._dynamo.comptime import comptime
from torch.utils.checkpoint import checkpoint

import torchmask
from tools.toolchain import ROOT
from torchmask._compat.dynamo import errors

WORKS = """
import torch, torchmask
x, m = torch.arange(4.0), torch.tensor([True, False, True, False])
assert torchmask.masked_sum(x, m) == 2
torch.optim.SGD([x.clone().requires_grad_()], lr=1)
"""


def warnings_of(code):
    done = python("-W", "always::RuntimeWarning", "-c", code)
    assert done.returncode == 0, done.stderr
    return [line for line in done.stderr.splitlines() if "torchmask has turned off" in line]


def test_dynamo_is_patched_on_first_use():
    code = """
import torch, torch._dynamo.symbolic_convert as convert, torch._dynamo.utils as utils
from torch._dynamo.variables.builder import VariableBuilder
functions = lambda: (convert.InstructionTranslator.run, utils.run_node, VariableBuilder.__call__)
before = functions()
import torchmask
torch.compile(torch.sin, backend="eager")(torch.ones(2))
assert "torchmask" in torch.compiler.list_backends() and functions() == before
torch.compile(torch.sin, backend="torchmask")
once = functions()
torchmask.compile(torch.sin)
assert not set(before) & set(once) and functions() == once
"""
    assert warnings_of(code) == []


def test_each_hook_of_the_import_fails_alone():
    code = f"""
import torch, torch._inductor.codecache as codecache
import torch._inductor.fx_passes.reinplace as reinplace, torch.distributed.tensor.experimental as dt
import torch.onnx._internal.exporter._decomp as onnx, torch.nested._internal.nested_tensor as jagged
import torch._subclasses.functional_tensor as functional
del codecache.FxGraphHashDetails, reinplace.InplaceableOp, dt.register_sharding
del onnx.create_onnx_friendly_decomposition_table, functional.disable_functional_mode
kind = jagged.NestedTensor
del jagged.NestedTensor
import torchmask
jagged.NestedTensor = kind
{WORKS}"""
    warned = warnings_of(code)
    assert len(warned) == len(set(warned)) == 6


def test_a_hook_that_fails_later_does_not_fail_torchs_import():
    code = f"""
import torchmask
from torchmask._compat import features, hooks
hooks.when_imported("torch._dynamo.eval_frame", features.Feature.ONNX, lambda module: module.gone)
{WORKS}"""
    assert len(warnings_of(code)) == 1


@pytest.mark.parametrize(
    "change",
    [
        "from torchmask._compat.dynamo import frames; frames.Frame.__init__ = lambda _, t: t.gone",
        "del torch._dynamo.variables.base.ValueMutationExisting",
    ],
    ids=["an attribute of a trace", "an import"],
)
def test_without_dynamos_hooks_it_is_torch_compile(change):
    code = f"""
import pytest, torch, torch._dynamo.symbolic_convert
{change}
{WORKS}
step = lambda x, m: x.clone().mul_(1)[m].sum()
for _ in range(2):
    assert torchmask.compile(step, backend="aot_eager")(x, m) == 2
assert torch._dynamo.utils.counters["graph_break"]
assert not torchmask.explain(step, backend="aot_eager")(x, m).static
with pytest.raises(RuntimeError, match="static=True.*cannot steer"):
    torchmask.compile(step, static=True)(x, m)
"""
    assert len(warnings_of(code)) == 1


def test_a_backend_gets_whatever_torch_compile_hands_it():
    seen = {}

    def backend(graph, inputs, **settings):
        seen.update(settings)
        return graph

    given = {"options": {"a": 1}}
    if "name" in inspect.signature(torch.compile).parameters:
        given["name"] = "step"
    torch.compile(lambda x: x + 1, backend=backend, **given)(torch.ones(1))
    expected = seen.copy()
    seen.clear()
    torchmask.compile(lambda x: x[x > 0].sum(), backend=backend, **given)(torch.ones(1))
    assert seen == expected and seen["options"] == {"a": 1}


def test_a_side_that_changes_an_unknown_field_of_dynamos_is_refused():
    def count(context):
        fields = vars(context._i_will_not_complain_if_bc_breaks_InstructionTranslator())
        fields["of_a_later_torch"] = fields.get("of_a_later_torch", 0) + 1

    def step(x):
        if x.any():
            comptime(count)
        return x + 1

    with pytest.raises(RuntimeError, match=r"cannot be put back.*of_a_later_torch"):
        torchmask.compile(step, static=True, backend="aot_eager")(torch.ones(2))


def test_a_flag_that_one_side_of_a_checkpoint_sets_is_not_lost():
    """torch lets a checkpoint set an attribute if it seems to put it back."""
    state = torch.nn.Module()
    state.flag = False

    def inner(x):
        if x.any():
            state.flag = True
        else:
            state.flag = False
        return x + 1

    step = torchmask.compile(
        lambda x: checkpoint(inner, x, use_reentrant=False), static=True, backend="aot_eager"
    )
    with pytest.raises(RuntimeError, match="static=True"):
        step(torch.ones(2, requires_grad=True))


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: x + 1 if x.any() else x, "branch"),
        (lambda x: x[x > 0], "selection"),
        (lambda x: x * x.sum().item(), "number"),
    ],
)
def test_dynamos_messages_are_still_recognised(function, kind):
    with pytest.raises(RuntimeError) as raised, torch._dynamo.error_on_graph_break(True):
        torch.compile(function, backend="eager")(torch.ones(2))
    assert errors.kind_of_break(str(raised.value)) == kind


def test_the_manual_lists_each_module_that_is_hooked():
    code = "import torchmask; print(*torchmask._compat.hooks._waiting)"
    manual, hooked = (ROOT / "docs/integration.md").read_text(), python("-c", code).stdout.split()
    assert hooked and [each for each in hooked if f"`{each}`" not in manual] == []
