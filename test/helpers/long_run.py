"""What the sweep and the generator share when they are run as programs."""

import faulthandler
import gc
import itertools
import logging
import warnings
from collections import Counter

import torch


def parse(parser):
    parser.add_argument(
        "--part",
        type=lambda text: tuple(map(int, text.split("/"))),
        default=(1, 1),
        help="2/3 runs the second of three parts",
    )
    parser.add_argument("--first", type=int, default=0, help="the number of cases to pass over")
    parser.add_argument("--verbose", action="store_true", help="prints each verdict")
    return parser.parse_args()


def run(jobs, arguments):
    """Each job is a name, and a function that returns a verdict. Returns how many failed."""
    faulthandler.enable()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    gc.set_threshold(100_000)  # tracing makes so many objects that collecting takes a fifth
    torch._dynamo.config.run_gc_after_compile = False
    verdicts, (part, parts) = Counter(), arguments.part
    for name, job in itertools.islice(jobs, arguments.first + part - 1, None, parts):
        try:
            verdict = job()
        except Exception as error:
            verdict = f"FAILED: {str(error)[:1500]}"
        verdicts[verdict.partition(":")[0]] += 1
        if arguments.verbose or verdict.startswith("FAILED"):
            print(f"{name}: {verdict}", flush=True)
    print(f"{verdicts.total()} cases: {dict(verdicts)}")
    return verdicts["FAILED"]
