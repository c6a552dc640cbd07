"""A compiler backend that records the graphs that inductor would be given."""

import re

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols


class Recorder:
    def __init__(self):
        self.graphs = []
        self.backend = aot_autograd(fw_compiler=self._keep)

    def _keep(self, module, inputs):
        self.graphs.append(module.graph)
        return make_boxed_func(module)

    @property
    def nodes(self):
        return [node for graph in self.graphs for node in graph.nodes]

    @property
    def text(self):
        return "\n".join(map(str, self.graphs))

    def needs_the_host(self):
        """Whether any shape depends on data, or any operator has to count a mask on the host."""
        for node in self.nodes:
            if free_unbacked_symbols(node.meta.get("val")):
                return True
            if any(name in str(node.target) for name in ("aten.index", "aten.masked_s", "nonzero")):
                return True
        return False


def kernels_in(code):
    """The names of those that inductor's code launches, which list their operators."""
    return set(re.findall(r"^ +((?:cpp|triton)_\w+)(?:\.run)?\(", code, re.MULTILINE))


def run_with_gradients(function, *arguments):
    """The results, the arguments afterwards, and the gradients of both."""
    leaves = [each.clone().requires_grad_(each.is_floating_point()) for each in arguments]
    copies = [each.clone() for each in leaves]
    results = function(*copies)
    outputs = [*(results if isinstance(results, tuple) else [results]), *copies]
    generator = torch.Generator().manual_seed(0)
    loss = sum(
        (each * torch.randn(each.shape, generator=generator).to(each.device)).sum()
        for each in outputs
        if each is not None and each.requires_grad
    )
    wanted = [each for each in leaves if each.requires_grad]
    return outputs, torch.autograd.grad(loss, wanted)
