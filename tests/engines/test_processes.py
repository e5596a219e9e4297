"""The library in threads, child processes and clusters."""

import multiprocessing
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anchorcore as ac
from anchorcore_backends import dispatch
from tests import strategies
from tests.engines.subprocesses import ROOT, read_output, run_python, start_python

ANCHORS = ac.anchors.points(1024, [4, 8])

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")  # these tests fork on purpose


def assign_batch(seed):
    """Assign a batch that is large enough for the compiled engine to use its threads."""
    boxes = strategies.random_boxes(np.random.default_rng(seed), 2, 12, extent=1000, largest=9)
    return ac.assign.max_iou(ANCHORS, boxes).counts


@pytest.fixture(scope="module")
def expected():
    counts = np.stack([assign_batch(seed) for seed in range(4)])
    assert counts.any()
    return counts


def test_threads_give_the_serial_result(expected):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(assign_batch, [*range(4)] * 8))
    np.testing.assert_array_equal(results, np.tile(expected, (8, 1, 1)))


def test_forced_engine_is_thread_local():
    def get_engine():
        return dispatch.select_engine([np.zeros(1)])[0]

    with ac.engine("portable"), ThreadPoolExecutor(1) as pool:
        assert get_engine() is dispatch.ARRAY_ENGINE
        assert pool.submit(get_engine).result() is not dispatch.ARRAY_ENGINE


class AssignmentDataset:
    def __len__(self):
        return 4

    def __getitem__(self, seed):
        return assign_batch(seed)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()})
)
def test_data_loader_workers_run_after_parent_used_threads(method, expected):
    data = pytest.importorskip("torch.utils.data")
    options = {"num_workers": 2, "multiprocessing_context": method, "timeout": 200}
    (batch,) = data.DataLoader(AssignmentDataset(), batch_size=4, **options)
    np.testing.assert_array_equal(batch, expected)


@pytest.mark.slow
def test_two_distributed_processes_give_the_serial_result(expected, tmp_path):
    pytest.importorskip("torch")
    code = f"""
import os, torch, torch.distributed as dist
from tests.engines.test_processes import assign_batch
rank, store = int(os.environ["RANK"]), {(tmp_path / "store").as_uri()!r}
dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
total = torch.from_numpy(assign_batch(rank)).sum()
dist.all_reduce(total)
dist.destroy_process_group()
print(int(total))
"""
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    ranks = [start_python(code, RANK=str(rank), **loopback) for rank in range(2)]
    assert [int(read_output(rank).split()[-1]) for rank in ranks] == [expected[:2].sum()] * 2


def test_public_objects_pickle():
    boxes, coder = np.float32([[3, 3, 9, 9]]), ac.coders.Delta(weights=(10, 10, 5, 5))
    match, detections = ac.assign.max_iou(ANCHORS, boxes), ac.detect(boxes[None], [[[0.9]]])
    anchors, coder_copy, match_copy, detections_copy = pickle.loads(
        pickle.dumps((ANCHORS, coder, match, detections))
    )
    assert anchors.levels == ANCHORS.levels
    np.testing.assert_array_equal(detections_copy[0].boxes, boxes)
    np.testing.assert_array_equal(
        match_copy.targets(boxes, [1], coder=coder_copy, background=0).boxes,
        match.targets(boxes, [1], coder=coder, background=0).boxes,
    )


@pytest.mark.slow
def test_importing_loads_no_optional_library():
    code = "import sys, anchorcore; print(*sys.modules)"
    optional = {
        "torch",
        "cupy",
        "jax",
        "numba",
        "triton",
        "matplotlib",
        "scipy",
        "yaml",
        "PIL",
        "rich",
    }
    assert not optional & {*run_python(code).split()}


@pytest.mark.slow
def test_missing_numba_falls_back_unless_forced():
    code = """
import sys
sys.modules["numba"] = None
import anchorcore as ac
print(ac.nms([[0, 0, 4, 3], [1, 0, 5, 3]], [0.1, 0.2], 0.5))
try:
    ac.engine("numba").__enter__()
except ModuleNotFoundError as error:
    print(error)
"""
    kept, message = run_python(code).splitlines()
    assert kept == "[1]"
    assert "anchorcore[fast]" in message


@pytest.mark.slow
def test_dask_example_finds_each_object_once():
    pytest.importorskip("distributed")
    script = str(ROOT / "examples" / "dask_tiles.py")
    code = f"import runpy; runpy.run_path({script!r}, run_name='__main__')"
    assert run_python(code) == f"{(12_000 // 40) ** 2:,} objects"  # the lattice's points
