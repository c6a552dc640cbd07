"""`outputs=`, `compile_module`, and messages that would break a graph."""

import collections
import copy
import dataclasses
import inspect
import logging.handlers
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import torchmask

LOGGER = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Result:
    loss: torch.Tensor | None
    logits: torch.Tensor | None


class Model(nn.Module):
    def __init__(self, kind=Result):
        super().__init__()
        self.head, self.kind = nn.Linear(4, 300), kind

    def forward(self, x, labels=None):
        logits = self.head(x)
        loss = None if labels is None else functional.cross_entropy(logits, labels)
        return self.kind(loss=loss, logits=logits)


def arguments():
    return torch.randn(6, 4), torch.tensor([3, -100, -100, 7, -100, -100])


@dataclasses.dataclass
class Halving:
    loss: torch.Tensor | None
    logits: torch.Tensor | None

    def __post_init__(self):
        self.loss = None if self.loss is None else self.loss / self.logits.dim()


class OwnDict(dict):
    pass


def fields_of(result):
    return result if isinstance(result, dict) else vars(result)


@pytest.mark.parametrize("kind", [Result, Halving, OwnDict, dict, collections.OrderedDict])
def test_the_other_fields_are_none(kind):
    model, given = Model(kind), arguments()
    compiled = torchmask.compile(model, outputs=["loss"], backend="aot_eager")
    found = compiled(*given)
    assert isinstance(compiled, nn.Module) and type(found) is kind
    assert_close(fields_of(found), {"loss": fields_of(model(*given))["loss"], "logits": None})
    assert_close(fields_of(compiled(given[0])), fields_of(model(given[0])))  # there is no loss


def test_a_field_that_is_dropped_is_not_computed():
    def skips(**options):
        return bool(torchmask.explain(Model(), head_capacity=2, **options)(*arguments()).rewritten)

    assert skips(outputs="loss") and not skips()


def test_any_other_result_comes_whole():
    function = torchmask.compile(outputs=["loss"], backend="aot_eager")(lambda x: (x + 1, x))
    assert_close(function(torch.ones(1)), (torch.full((1,), 2.0), torch.ones(1)))


def test_many_functions_do_not_share_one_limit_of_recompilations():
    for number in range(10):
        function = eval(f"lambda x: dict(loss=x + {number})")
        compiled = torchmask.compile(function, outputs=["loss"], backend="eager", fullgraph=True)
        assert compiled(torch.zeros(()))["loss"] == number


@pytest.mark.parametrize("outputs", [[], [0], 3])
def test_bad_outputs(outputs):
    with pytest.raises(TypeError, match="outputs must be the names"):
        torchmask.compile(Model(), outputs=outputs)
    with pytest.raises(TypeError, match="training_outputs must be"):
        torchmask.compile_module(Model(), training_outputs=outputs)


def test_a_module_is_compiled_in_place():
    model, given = Model(), arguments()
    expected, keys, signature = (
        model(*given),
        list(model.state_dict()),
        inspect.signature(model.forward),
    )
    assert torchmask.compile_module(model, training_outputs=["loss"], backend="aot_eager") is None
    assert (list(model.state_dict()), inspect.signature(model.forward)) == (keys, signature)
    assert_close(vars(model(*given)), {"loss": expected.loss, "logits": None})
    for whole in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.eval()):
        assert_close(vars(whole(*given)), vars(expected))
    with pytest.raises(TypeError, match=r"nn\.Module"):
        torchmask.compile_module(torch.sin)


@pytest.fixture
def logged():
    handler = logging.handlers.BufferingHandler(99)
    LOGGER.addHandler(handler)
    yield lambda: [each.getMessage() for each in handler.buffer]
    LOGGER.removeHandler(handler)


@pytest.mark.parametrize("head_capacity", [2, None], ids=["rows are skipped", "none are"])
def test_a_message_is_issued_on_every_call(head_capacity, logged):
    def step(layer, x, labels):
        logits = layer(x)
        LOGGER.warning("%s rows", len(x))
        warnings.warn("careful", RuntimeWarning, stacklevel=1)
        return functional.cross_entropy(logits, labels)

    given, options = (nn.Linear(4, 300), *arguments()), {"head_capacity": head_capacity}
    compiled = torchmask.compile(step, backend="aot_eager", **options)
    with pytest.warns(RuntimeWarning, match="careful") as caught:
        assert_close([compiled(*given), compiled(*given)], [step(*given)] * 2)
        assert logged().count("6 rows") == sum("careful" in str(x.message) for x in caught) == 3
        assert torchmask.explain(step, **options)(*given).static == bool(head_capacity)


def test_a_message_in_a_function_without_tensors_is_not_lost(logged):
    def step(items):
        LOGGER.warning("once")
        items.append(1)

    torchmask.compile(step, backend="aot_eager")([])
    assert logged() == ["once"]


@pytest.mark.skipif(torch.__version__ < "2.16", reason="dynamo itself may guard on the text")
def test_a_message_with_a_new_text_each_time_compiles_nothing_again(logged):
    def step(layer, x, labels, name):
        LOGGER.warning("at %s", name)
        return functional.cross_entropy(layer(x), labels)

    given = nn.Linear(4, 300), *arguments()
    compiled = torchmask.compile(step, backend="aot_eager", head_capacity=2)
    compiled(*given, "a")
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(*given, "b")
    assert logged() == ["at a", "at b"]


@pytest.mark.filterwarnings("error:stop")
def test_a_warning_that_raises_keeps_its_place():
    def step(layer, x, labels, calls):
        warnings.warn("stop", stacklevel=1)
        calls.add_(1)
        return functional.cross_entropy(layer(x), labels)

    calls, compiled = torch.zeros(()), torchmask.compile(step, backend="aot_eager", head_capacity=2)
    with pytest.raises(UserWarning, match="stop"):
        compiled(nn.Linear(4, 300), *arguments(), calls)
    assert calls == 0
