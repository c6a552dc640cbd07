"""A merged tensor is one new tensor. Code that could tell must not see that."""

import torch
from branching import assert_static, calls, compiled, each_of, masks, place_of, refusal_of, vector
from opinfos import with_the_pinned_op_db
from torch import Tensor, nn

import torchmask
from torchmask._compile.capture.branches.observable import ALWAYS_KEPT, aspects_shown_by


def writes_through_contiguous(x, m):
    square = x.detach().view(2, 3)
    y = square.t().contiguous().t() if m.any() else square * 2
    y.contiguous().add_(1)
    return y + 0


def writes_to_what_a_reshape_was_made_of(x, m):
    y = x.view(3, 2).t() * 2 if m.any() else x.view(2, 3) * 3
    flat = y.reshape(-1)
    y += 1
    return flat + 0


def asks_for_strides(x, m):
    y = x.view(3, 2).t() if m.any() else x.view(2, 3)
    return y * (y * 2).stride(0) + y.is_contiguous()


def asks_for_requires_grad(x, m):
    loss = x[m].sum() if m.any() else x.new_zeros(())
    return x.sum() + loss if (loss * 2).requires_grad else x.sum() * 0


def asks_for_its_history(x, m):
    y = x.detach() * 2 if m.any() else x * 1
    return y + y.is_leaf


def uses_it_as_a_key(x, m):
    other = x * 2
    y = x if m.any() else other
    return y * {x: 3}.get(y, 5)


def compares_with_itself_on_a_side(x, m):
    return x * (2 + (x.contiguous() is x)) if m.any() else x + 0


def writes_to_the_item_of_a_loop(x, m):
    indices = m[:4].nonzero()[:, 0]
    for index in indices:
        index += 1
    return x[indices].sum()


def writes_to_a_known_index_on_a_side(x, m):
    for index in m[:2].nonzero()[:, 0]:
        after = index + 1
        if m[2]:
            after += 1
        x = x + x[after]
    return x + 0


def branches_on_a_constant(x, m):
    if m.all():
        assert torch.tensor(False), "all are set"
    return x + 1 if torch.tensor(2.0) > 1 else x


@each_of(
    writes_through_contiguous,
    writes_to_what_a_reshape_was_made_of,
    asks_for_strides,
    asks_for_requires_grad,
    asks_for_its_history,
    uses_it_as_a_key,
    compares_with_itself_on_a_side,
    writes_to_the_item_of_a_loop,
    writes_to_a_known_index_on_a_side,
    branches_on_a_constant,
)
def test_it_is_as_in_eager_code(function):
    assert_static(function)


def test_a_parameter_keeps_its_type():
    def step(x, m, layer):
        weight = layer.bias if m.any() else x
        return weight * (1 + isinstance(weight, nn.Parameter))

    assert_static(step, calls(nn.Linear(6, 6).double()))


def test_requires_grad_that_one_side_sets_by_a_write_is_refused():
    def step(x, m):
        y = torch.zeros_like(x)
        if m.any():
            y.add_(x)
        return x * y.requires_grad

    message = refusal_of(step)
    assert "requires_grad" in message and place_of(step, 2) in message


def test_a_view_that_one_sides_strides_forbid_is_refused():
    def step(x, m):
        return (x.expand(2, 6) if m.any() else x.repeat(2, 1)).view(-1) * 1

    assert "view" in refusal_of(step)


def test_a_module_may_assign_its_buffers_on_a_side_and_after_a_merge():
    class Meter(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps, self.mean = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()).double())

        def forward(self, x, m):
            if m.any():
                self.steps += 1
            self.mean = x[m].mean().detach() if m.any() else self.mean
            return x * self.steps + self.mean

    assert_static(lambda x, m, meter: meter(x, m), calls(Meter()))


class Attach(torch.autograd.Function):
    """As an auxiliary loss is attached to an activation."""

    @staticmethod
    def forward(ctx, output, loss):
        ctx.save_for_backward(loss)
        return output.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones_like(ctx.saved_tensors[0])


def attaches_on_a_side(x, m):
    return Attach.apply(x * 2, x.square().sum()) if m.any() else x * 3


def attaches_to_what_one_side_reads(x, m):
    attached = Attach.apply(x * 2, x.square().sum())
    return attached + 1 if m.any() else x * 3


class Decaying(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x.clone(), weight.clone()

    @staticmethod
    def backward(ctx, of_x, of_weight):
        return of_x, of_weight + 0.1 * ctx.saved_tensors[0]


def reads_one_of_two_results(x, m):
    a, b = Decaying.apply(x * 2, x * 3)
    return a + 0 if m.any() else a * b


@each_of(attaches_on_a_side, attaches_to_what_one_side_reads, reads_one_of_two_results)
def test_a_gradient_out_of_nothing_exists_only_if_its_backward_runs(function):
    assert_static(function)


def test_a_write_in_backward_is_not_lost():
    class Counting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, total):
            ctx.total = total
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            ctx.total.add_(grad)
            return grad, None

    def step(x, m, total):
        return Counting.apply(x, total)[m].exp().sum()

    x, m, total = vector(), masks()[0], torch.zeros(6).double()
    compiled(step, static=False)(x, m, total).backward()
    torch.testing.assert_close(total, x.grad)
    assert "backward of this autograd.Function writes" in refusal_of(step, x, m, total)


def test_a_write_that_autograd_is_not_told_of_after_a_side_has_saved_the_tensor():
    def step(x, m, weight):
        y = x * weight if m.any() else x * 1
        weight.data.mul_(0.5)
        return y

    def in_a_later_branch(x, m, weight):
        y = x * weight if m.any() else x * 1
        if m[2]:
            weight.data.mul_(0.5)
        return y

    def on_the_other_side(x, m, weight):
        if m.any():
            return x * weight
        weight.data.mul_(0.5)
        return x * 1

    for each in (step, in_a_later_branch):
        assert "written afterwards" in refusal_of(each, vector(), masks()[0], vector(1))
    assert_static(on_the_other_side, calls(vector(1)))


def test_a_write_to_a_merged_tensor_that_one_side_has_saved():
    def step(x, m, saves):
        y = (x.exp() if saves else x * 3) if m.any() else x * 2
        y += 1
        return y

    assert_static(step, calls(False))
    assert "written afterwards" in refusal_of(step, *calls(True)[0])


def test_explain_names_the_parameters_that_may_get_zeros():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.shared, self.rare = nn.Linear(6, 6), nn.ModuleList([nn.Linear(6, 6)])

        def forward(self, x, m):
            y = self.shared(x)
            return self.rare[0](y) if m.any() else y * 2

    model = Experts().double()
    report = torchmask.explain(model, static=True, backend="aot_eager")(vector(), masks()[0])
    assert sorted(report.zero_gradients) == ["self.rare.0.bias", "self.rare.0.weight"]
    assert report.static and "self.rare.0.weight" in str(report)
    compiled(model)(vector(), masks()[1]).sum().backward()
    assert not model.rare[0].weight.grad.any()


def _gives_tensors_alone(name):
    packet = getattr(torch.ops.aten, name, None)
    schemas = [getattr(packet, each)._schema for each in packet.overloads()] if packet else []
    methods = [x for x in schemas if x.arguments and str(x.arguments[0].type) == "Tensor"]
    return methods and any("Tensor" in str(y.type) for x in methods for y in x.returns)


# These make a tensor as operators do, under a name that no operator has.
MAKE_TENSORS = """
    H T mH mT data real imag bfloat16 bool byte cdouble cfloat char double float half int long short
    new new_tensor unique to_sparse_coo as_subclass module_load lu qr cholesky eig symeig lstsq
    solve ipu mtia xpu polygamma
"""
# Dynamo cannot trace these, or torch has removed them.
NEVER_TRACED = "apply_ map_ map2_ reinforce names has_names resize resize_as"


@with_the_pinned_op_db
def test_each_public_attribute_is_accounted_for():
    public = {name for name in dir(Tensor) if not name.startswith("_")}
    known = {x for x in public if aspects_shown_by(x) or _gives_tensors_alone(x)}
    assert public - known - ALWAYS_KEPT - {*MAKE_TENSORS.split(), *NEVER_TRACED.split()} == set()
