import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integrations.train_distributed import TORCHVISION_NAMES, YOLO_NAMES


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback interface")
def test_rank_without_objects_gets_the_gradients_of_the_original_loss(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "tests.integrations.train_distributed", tmp_path],
        check=True,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        timeout=600,
    )
    for rank in range(2):
        errors = json.loads((tmp_path / f"errors-{rank}.json").read_text())
        assert list(errors) == YOLO_NAMES + TORCHVISION_NAMES
        assert all(error < 1e-4 for error in errors.values()), errors
