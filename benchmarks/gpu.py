"""Time the default engine on a GPU, beside what users run there today.

Run ``python -m benchmarks.gpu [SUITE ...]``. It fails if an answer differs or a floor is missed.
"""

import importlib
import pkgutil
import sys
import traceback

import torch

from benchmarks import gpu_suites
from benchmarks.gpu_harness import HEADER, report_cases
from benchmarks.peers import print_skipped_peers

SUITE_NAMES = [module.name for module in pkgutil.iter_modules(gpu_suites.__path__)]


def main(names):
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n\n{HEADER}")
    failed = []
    for name in names:
        try:
            failed += report_cases(
                importlib.import_module(f"{gpu_suites.__name__}.{name}").cases("cuda")
            )
        except Exception:  # the other suites still run, since a GPU's time is scarce
            traceback.print_exc()
            failed.append(name)
    print_skipped_peers()
    return f"Failed: {'; '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or SUITE_NAMES))
