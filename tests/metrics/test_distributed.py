"""The example of distributed evaluation."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_torch_distributed_and_dask_equal_one_process():
    pytest.importorskip("torch")
    pytest.importorskip("dask")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    output = subprocess.check_output(
        [sys.executable, "-m", "examples.distributed_evaluation"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"ANCHORCORE_ENGINE": "array", "GLOO_SOCKET_IFNAME": loopback},
        text=True,
        timeout=300,
    )
    one_process, *distributed = map(float, re.findall(r"AP ([\d.]+)", output))
    assert 0 < one_process < 1
    assert distributed == [one_process, one_process]
    assert "repeats 1" in output
