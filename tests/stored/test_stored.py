"""Files and pickles of earlier releases load, and give the results that they gave then."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import anchorcore as ac
from tests.stored.usage import compute_results, load_objects

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/results.npz"))
SAMPLES = [
    pytest.param(release, key.removesuffix(".0"), id=f"{release.name}-{key.removesuffix('.0')}")
    for release in RELEASES
    for key in np.load(release / "results.npz")
    if key.endswith(".0")
]


@pytest.mark.parametrize(("release", "name"), SAMPLES)
@pytest.mark.parametrize("is_saved_again", [False, True], ids=["loaded", "saved_again"])
def test_pickled_object_gives_its_released_results(release, name, is_saved_again):
    stored = load_objects(release)[name]
    if is_saved_again:
        stored = pickle.loads(pickle.dumps(stored))
    with np.load(release / "results.npz") as archive:
        expected = [archive[key] for key in archive if key.rpartition(".")[0] == name]
    for actual, result in zip(compute_results(stored), expected, strict=True):
        np.testing.assert_allclose(actual, result, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_every_pickled_object_has_results_and_a_repr(release):
    objects = load_objects(release)
    assert set(objects) == {case.values[1] for case in SAMPLES if case.values[0] == release}
    assert all(map(repr, objects.values()))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
@pytest.mark.parametrize("suffix", ["cfg", "txt", "yaml"])
def test_anchor_file_reads_as_the_set_that_wrote_it(release, suffix):
    strides = (16, 32) if suffix == "txt" else None  # a plain list has no strides
    anchors = ac.read_anchors(release / f"anchors.{suffix}", strides=strides)
    assert anchors == load_objects(release)["anchor_set"]
