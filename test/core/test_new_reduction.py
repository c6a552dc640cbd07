"""A reduction with a state of several fields needs only its definition, on the CPU and on CUDA."""

import platform
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import native
import pytest
from thinning import IN_FULL

from tools.toolchain import ROOT

# Welford's variance: unlike the core's own, it has no fold and takes one element at a time.
VARIANCE = """
TM_REDUCER void tm_welford_start(tm_state *s, tm_arithmetic in) {
  (void)in;
  s->field[0] = s->field[1] = s->field[2] = tm_real(0);
}
TM_REDUCER void tm_welford_combine(tm_state *s, tm_arithmetic in, const tm_state *other) {
  (void)in;
  const double count = s->field[0].real + other->field[0].real;
  const double gap = other->field[1].real - s->field[1].real;
  const double share = count > 0 ? other->field[0].real / count : 0;
  s->field[2].real += other->field[2].real + gap * gap * s->field[0].real * share;
  s->field[1].real += gap * share;
  s->field[0].real = count;
}
TM_REDUCER void tm_welford_add(tm_state *s, tm_arithmetic in, tm_wide x) {
  const tm_state one = {{tm_real(1), x, tm_real(0), tm_real(0)}};
  tm_welford_combine(s, in, &one);
}
TM_REDUCER tm_wide tm_spread_finish(const tm_state *s, tm_arithmetic in, tm_tally tally) {
  (void)in;
  return tm_real(s->field[2].real / (double)tally.counted);
}
"""

# It takes the place of the harness's main.c, and prints the largest error against two passes.
PROGRAM = r"""
#include "harness.h"
#include <math.h>
#include <stdio.h>
#include <string.h>

int main(void) {
  const extents shapes[] = {{2, {37, 53}}, {2, {70001, 3}}, {2, {2, 70001}}};
  double worst = 0;
  for (int i = 0; i < 12; i++) {
    const extents *shape = &shapes[i % 3];
    const int dim = i / 3 % 2;
    const tm_dtype dtype = i < 6 ? TM_FLOAT32 : TM_FLOAT64;
    const tensor *x = new_tensor(shape, dtype, dtype_width(dtype), CONTIGUOUS);
    const tensor *mask = new_tensor(shape, TM_BOOL, 1, CONTIGUOUS);
    const tensor *out = new_array(shape->size[!dim], dtype, dtype_width(dtype));
    for (int64_t at = 0; at < numel(shape); at++) {
      *actual(mask, shape, at) = !one_in(4) || at < shape->size[1] || at % shape->size[1] == 0;
      write_real(actual(x, shape, at), dtype, *actual(mask, shape, at) ? 1e4 + below(9) : NAN);
    }
    SUCCEEDS(tm_masked_reduce(begin_call(), out->view.data, &x->view, &mask->view,
                              &(tm_statistic){.op = TM_SPREAD, .dims = 1U << dim}));
    for (int64_t j = 0; j < shape->size[!dim]; j++) {
      double count = 0, sum = 0, squares = 0;
      for (int pass = 0; pass < 2; pass++) {
        for (int64_t k = 0; k < shape->size[dim]; k++) {
          const int64_t at = dim ? j * shape->size[1] + k : k * shape->size[1] + j;
          const double value = read_real(actual(x, shape, at), dtype);
          if (!isnan(value) && pass == 0) count += 1, sum += value;
          if (!isnan(value) && pass == 1) squares += pow(value - sum / count, 2);
        }
      }
      const double error = fabs(read_real(actual(out, &out->shape, j), dtype) - squares / count);
      worst = error <= worst ? worst : isnan(error) ? INFINITY : error;
    }
    memcpy(out->model, out->memory, out->bytes);
    end_case();
  }
  printf("%g", worst);
}
"""


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    folder = tmp_path_factory.mktemp("variance")
    for part in ("csrc", "test/core", "test/cuda/simt"):
        shutil.copytree(ROOT / part, folder / part)
    (folder / "test/core/main.c").write_text(PROGRAM)

    def insert(name, marker, text):
        path = folder / "csrc" / name
        changed, count = re.subn(marker, lambda found: text + found[0], path.read_text(), count=1)
        assert count == 1
        path.write_text(changed)

    insert("torchmask.h", "  TM_SUM,", "TM_SPREAD,")  # first, so that every other number changes
    insert("reducers.h", r"X\(TM_STATE_SUM,", "X(TM_STATE_WELFORD, welford, TM_NO_FOLD, 3, 3) ")
    insert("reducers.h", r"X\(TM_SUM,", "X(TM_SPREAD, TM_STATE_WELFORD, tm_spread_finish, 0, NAN) ")
    insert("reducers.h", "// Sum and mean", VARIANCE)
    return folder


def compile_in(tree, command, sources):
    def build(source):
        subprocess.run([*command, "-c", source, "-o", f"{source}.o"], cwd=tree, check=True)
        return tree / f"{source}.o"

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(build, sources))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator is written for x86-64")
def test_a_variance_runs_on_the_cpu_and_the_emulator(tree):
    native.require("gcc", "g++")
    c = ["gcc", "-std=c11", "-Og", *native.FLAGS]
    harness = [f"test/core/{name}.c" for name in ("main", "fixture", "chance", "numbers")]
    shared = compile_in(tree, c, [*native.core_sources(), *harness])
    patterns = ["*.cu"] if IN_FULL else ["cuda/reduce/*.cu", "backend.cu"]
    emulated = [path for each in (*patterns, "simt/*.cpp") for path in tree.rglob(each)]
    linker = ["g++"] if IN_FULL else ["g++", "-no-pie", "-Wl,--unresolved-symbols=ignore-all"]
    for target in (
        compile_in(tree, c, [native.CPU_TARGET]),
        compile_in(tree, native.EMULATE, emulated),
    ):
        done = native.run([native.link(linker, [*shared, *target], tree / "run")])
        assert done.returncode == 0 and float(done.stdout) < 1e-5, done.stdout
