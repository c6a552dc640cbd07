"""Prints what a bug report needs, and checks each kernel family against stock PyTorch."""

import platform
import sys

import torch

import torchmask
from torchmask._compat import features, vetting
from torchmask._library import BUILD_INFO, PATH
from torchmask._versions import IN_WORDS


def failed_checks(device: str) -> list[str]:
    image = torch.rand(3, 67, 131, generator=torch.Generator().manual_seed(0))
    mask = image[0] > 0.5
    x, m = image.to(device), mask.to(device)
    pairs = {
        "masked_select": (torchmask.masked_select(x, m), image.masked_select(mask)),
        "masked_scatter": (torchmask.masked_scatter(x, m, -x), image.masked_scatter(mask, -image)),
        "where": (torchmask.where(m, x, 2), torch.where(mask, image, 2)),
        "bool_sum": (torchmask.bool_sum(m, 0), mask.sum(0)),
        "masked_amax": (torchmask.masked_amax(x, ~m), image[:, ~mask].amax()),
        "normalize": (torchmask.normalize(x, [0.25], [3]), (image - 0.25) / torch.tensor([3.0])),
    }
    return [name for name, (ours, stock) in pairs.items() if not torch.equal(ours.cpu(), stock)]


def main() -> int:
    built_with_cuda = BUILD_INFO["cuda"] is not None
    architectures = ", ".join(BUILD_INFO["cuda_architectures"])
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    print(f"torchmask     {torchmask.__version__}, built for torch {BUILD_INFO['torch']}")
    print(f"shim          {PATH}")
    print(f"torch         {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"python        {platform.python_version()} on {platform.platform()}")
    print(f"tested on     {IN_WORDS}")
    if not vetting.is_tested():
        print("probes        these versions are untested, so the hooks were probed")
        for name, cause in vetting.failures().items():
            print(f"turned off    {features.Feature[name].value}: {cause}")
    print(f"CPU kernels   {torchmask.kernel_set()}")
    if built_with_cuda:
        print(f"CUDA kernels  {architectures} (CUDA {BUILD_INFO['cuda']})")
    else:
        print("CUDA kernels  not built")
    print(f"GPU           {gpu or 'none'}")
    status = 0
    for device in ["cpu", "cuda"] if gpu and built_with_cuda else ["cpu"]:
        failed = failed_checks(device)
        print(f"self-check    {device}: {'FAILED ' + ', '.join(failed) if failed else 'passed'}")
        status |= bool(failed)
    return status


if __name__ == "__main__":
    sys.exit(main())
