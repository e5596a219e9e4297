"""Fitting anchors, beside the k-means that YOLOv5's autoanchor runs before it starts to evolve.

`benchmarks.datasets` compares the fitness with autoanchor's own, and times coverage.
"""

from functools import partial

import numpy as np
from scipy.cluster.vq import kmeans

import anchorcore as ac
from anchorcore.analysis.shapes import compute_ratio_metrics
from benchmarks import datasets
from benchmarks.harness import Case, Peer


def run_whitened_kmeans(wh):
    deviation = wh.std(axis=0)
    return kmeans(wh / deviation, 9, iter=30, seed=0)[0] * deviation


def create_case(name, wh, floor=None):
    def assert_higher_fitness(actual, peer_result):
        assert (
            compute_ratio_metrics(wh, np.asarray(actual), 4)[2]
            > compute_ratio_metrics(wh, peer_result, 4)[2]
        )

    peers = {
        "SciPy k-means, 30 starts": Peer(partial(run_whitened_kmeans, wh), assert_higher_fitness)
    }
    title = f"9 anchors for {len(wh):,} {name} boxes"
    return Case(title, partial(ac.fit_anchors, count=9), (wh,), peers, floor)


def cases(data):
    wh = datasets.generate_labels().box_wh(640)
    yield create_case("generated", wh[:5000])
    yield create_case("generated", wh, floor=10)
    if data:
        for name, file in (("VOC", "voc0712_trainval"), ("WIDER FACE", "widerface_val")):
            yield create_case(
                name, datasets.load_labels(data / "gt" / f"{file}.npz").box_wh(640), floor=10
            )
