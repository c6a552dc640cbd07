"""A hook that does not fit the installed torch costs its own feature, and nothing else."""

import operator

import pytest
import torch
from support import python

from tools.toolchain import ROOT
from torchmask._compat import frames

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
import torch, torch._dynamo.backends.registry as registry, torch._inductor.codecache as codecache
import torch._inductor.fx_passes.reinplace as reinplace, torch.distributed.tensor.experimental as dt
import torch.onnx._internal.exporter._decomp as onnx, torch.nested._internal.nested_tensor as jagged
import torch._subclasses.functional_tensor as functional
del registry._BACKENDS, codecache.FxGraphHashDetails, reinplace.InplaceableOp, dt.register_sharding
del onnx.create_onnx_friendly_decomposition_table, functional.disable_functional_mode
kind = jagged.NestedTensor
del jagged.NestedTensor
import torchmask
jagged.NestedTensor = kind
{WORKS}"""
    warned = warnings_of(code)
    assert len(warned) == len(set(warned)) == 7


def test_a_hook_that_fails_later_does_not_fail_torchs_import():
    code = f"""
import torchmask
from torchmask._compat import hooks
hooks.when_imported("torch._dynamo.eval_frame", "a feature", lambda module: module.renamed)
{WORKS}"""
    assert len(warnings_of(code)) == 1


@pytest.mark.parametrize(
    "change",
    [
        "del torch._dynamo.symbolic_convert.SpeculationLog.clear",
        "import torchmask._compat.frames as frames; frames.Frame.__init__ = lambda _, t: t.renamed",
        "del torch._C._is_alias_of",
        "del torch._dynamo.variables.base.ValueMutationExisting",
    ],
    ids=["a name", "an attribute of a trace", "a name that a later stage uses", "an import"],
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


def test_the_installed_torch_has_each_name():
    import torch._dynamo

    assert all(each is not None for each in operator.attrgetter(*frames.NAMES_IN_TORCH)(torch))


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
    assert frames.kind_of_break(str(raised.value)) == kind


def test_the_manual_lists_each_module_that_is_hooked():
    code = "import torchmask; print(*torchmask._compat.hooks._waiting)"
    manual, hooked = (ROOT / "docs/integration.md").read_text(), python("-c", code).stdout.split()
    assert hooked and [each for each in hooked if f"`{each}`" not in manual] == []
