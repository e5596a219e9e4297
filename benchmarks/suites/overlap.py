"""Pairwise and aligned overlaps, and overlapping pairs."""

from functools import partial

import numpy as np
import shapely
import supervision
import torch
from torchvision import ops

import anchorcore as ac
from benchmarks import inputs
from benchmarks.harness import Case, Peer, assert_close
from benchmarks.peers import import_peer

powerboxes = import_peer("powerboxes")

TORCHVISION = {
    "iou": ops.box_iou,
    "giou": ops.generalized_box_iou,
    "diou": ops.distance_box_iou,
    "ciou": ops.complete_box_iou,
}


def check_distance(ours, theirs):
    assert_close(ours, 1 - theirs)


def create_peers(kind, a, b):
    peers = {}
    if kind in TORCHVISION:
        peers["torchvision"] = Peer(
            partial(TORCHVISION[kind], torch.from_numpy(a), torch.from_numpy(b))
        )
    if kind in ("iou", "ios"):
        metric = supervision.OverlapMetric[kind.upper()]
        peers["supervision"] = Peer(partial(supervision.box_iou_batch, a, b, metric))
    # powerboxes' DIoU and CIoU skip disjoint pairs, and so give different results.
    for prefix, name in (("", "powerboxes"), ("parallel_", "powerboxes, parallel")):
        if powerboxes and kind in ("iou", "giou"):
            call = getattr(powerboxes, f"{prefix}{kind}_distance")
            peers[name] = Peer(partial(call, a, b), check_distance)
    return peers


def create_matrix_case(n, m, kind="iou", floor=None, peer_name=None, engine="numba"):
    a, b = inputs.generate_boxes(n), inputs.generate_boxes(m, seed=1)
    peers = {
        name: peer for name, peer in create_peers(kind, a, b).items() if peer_name in (None, name)
    }
    name = f"`iou`, {n:,} x {m:,}" + f", {kind}" * (kind != "iou")
    name += ", without Numba" if engine == "array" else f", against {peer_name}" * bool(peer_name)
    return Case(name, partial(ac.iou, kind=kind), (a, b), peers, floor, engine)


def create_pairs_case(n):
    a, b = (inputs.generate_boxes(n, extent=60 * n**0.5, largest=60, seed=seed) for seed in (0, 1))
    shapes = [shapely.box(*x.T) for x in (a, b)]

    def check_pairs(ours, theirs):  # the tree also lists boxes that only touch
        keys = theirs[0] * n + theirs[1]
        assert_close(
            ours.first * n + ours.second,
            np.sort(keys[ac.aligned_iou(a[theirs[0]], b[theirs[1]]) > 0]),
        )

    tree = Peer(lambda: shapely.STRtree(shapes[1]).query(shapes[0]), check_pairs)
    name = f"`overlapping_pairs`, {n:,} x {n:,}"
    return Case(name, ac.overlapping_pairs, (a, b), {"shapely, R-tree": tree}, 2)


def cases(_):
    yield create_matrix_case(10, 10, floor=4, peer_name="torchvision")
    yield create_matrix_case(10, 10)
    yield create_matrix_case(100, 100, floor=1.5)
    for kind in ("iou", "giou", "diou", "ciou", "ios"):
        yield create_matrix_case(1000, 1000, kind, 5)
    for kind in ("iou", "giou", "diou", "ciou"):
        yield create_matrix_case(200_000, 7, kind, 5)
    yield create_matrix_case(50, 200_000, floor=5)
    yield create_matrix_case(4000, 4000, floor=5)
    for n, m in ((100, 100), (1000, 1000), (200_000, 7), (7, 200_000)):
        yield create_matrix_case(n, m, floor=1, peer_name="torchvision", engine="array")
    yield from map(create_pairs_case, (1000, 100_000))
