"""torch.export, saved programs and AOTInductor packages.

Run this file with a release's number to write its saved programs. The old ones stay: users keep
theirs too.
"""

import io
import sys
from pathlib import Path

import catalogue
import pytest
import torch
from catalogue import CASES, HEADS
from support import outputs
from torch import nn

import torchmask as tm

SAVED = Path(__file__).with_name("saved")
ADDED = ["pack, samples", "pack, several", "unpack_, samples", "mask_indices, samples", "unpad"]
ADDED += [f"masked_{name}" for name in ("var", "whiten", "logsumexp", "argmax", "softmax")]
ADDED += ["masked_log_softmax", "masked_mean, dtype"]


class Pipeline(nn.Module):
    def forward(self, image, mask, std):
        pixels = tm.normalize(image, [0.5], std, scale=1 / 255, dtype=torch.float32).movedim(0, -1)
        rows, count = tm.pack(pixels, mask, 12, fill=1)
        changed = tm.unpack_(pixels.clone(), mask, rows * 2)
        tm.masked_fill_(changed, tm.bool_not(mask)[..., None], 0.25)
        scattered = tm.masked_scatter(changed, mask[..., None], -rows)
        blended = tm.where(scattered > 0, changed, 3)
        return blended, count, tm.masked_mean(pixels, mask[..., None], (0, 1)), tm.bool_sum(mask, 1)


def stock(image, mask, std):
    pixels = ((image / 255 - 0.5) / std[:, None, None]).movedim(0, -1)
    blended = torch.where(mask[..., None], torch.where(pixels < 0, pixels * 2, 3), 0.25)
    return blended, mask.sum(), pixels[mask].mean(0), mask.sum(1)


def inputs(width=5, std=0.25):
    image = torch.randint(256, (3, 4, width), dtype=torch.uint8)
    mask = torch.randperm(4 * width).view(4, width) < 9
    return image, mask, torch.tensor([0.5, std, 2.0])


def export():
    width = torch.export.Dim("width")
    return torch.export.export(Pipeline(), inputs(), dynamic_shapes=[{2: width}, {1: width}, None])


def check(run, zero_std_error=ValueError, message="normalize: .*std"):
    for width in (5, 8):
        arguments = inputs(width)
        torch.testing.assert_close(tuple(run(*arguments)), stock(*arguments))
    with pytest.raises(zero_std_error, match=message):
        run(*inputs(std=0.0))


@pytest.mark.parametrize("decomposed", [False, True])
def test_a_program_is_saved_and_loaded_with_its_std_check(decomposed):
    file = io.BytesIO()
    torch.export.save(export().run_decompositions() if decomposed else export(), file)
    check(torch.export.load(io.BytesIO(file.getvalue())).module())


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_programs_saved_by_each_release_still_run(release):
    check(torch.export.load(SAVED / f"pipeline-{release}.pt2").module())


class Statistics(nn.Module):
    """What release 0.2 added."""

    def forward(self, x, y, m):
        return [outputs(CASES[name].ours(x, y, m)) for name in ADDED], HEADS[0](x, y, m)


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_a_program_with_the_operators_of_0_2_still_runs(release):
    arguments = catalogue.inputs()
    expected = [outputs(CASES[name].stock(*arguments)) for name in ADDED], HEADS[0](*arguments)
    torch.testing.assert_close(
        torch.export.load(SAVED / f"statistics-{release}.pt2").module()(*arguments), expected
    )


@pytest.mark.parametrize("strict", [False, True])
def test_sizes_that_depend_on_data_export(strict):
    class Select(nn.Module):
        def forward(self, x, mask):
            return tm.masked_select(x, mask) * 2, tm.pack(x, mask)[0], tm.mask_indices(mask)[0]

    x = torch.randn(9)
    program = torch.export.export(Select(), (x, x > 0), strict=strict).module()
    torch.testing.assert_close(program(x, x < 1), (x[x < 1] * 2, x[x < 1], torch.where(x < 1)[0]))


def test_an_aotinductor_package_runs_with_its_std_check(tmp_path):
    path = str(tmp_path / "pipeline.pt2")
    torch._inductor.aoti_compile_and_package(export(), package_path=path)
    # The package's C interface turns every exception into a RuntimeError of its own.
    check(torch._inductor.aoti_load_package(path), RuntimeError, None)


if __name__ == "__main__":
    programs = {
        "pipeline": export(),
        "statistics": torch.export.export(Statistics(), catalogue.inputs()),
    }
    for name, program in programs.items():
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds this machine's paths
        torch.export.save(program, SAVED / f"{name}-{sys.argv[1]}.pt2")
