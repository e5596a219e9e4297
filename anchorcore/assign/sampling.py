"""Subsamples a match, so that negative anchors do not dominate the loss."""

import dataclasses
import functools
import math

import numpy as np

from anchorcore import _checks as check
from anchorcore.assign.match import Match
from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array, as_floats
from anchorcore_backends.compiler.formula import Column, Namespace, Range
from anchorcore_backends.dispatch import composite, planned_composite, untraceable

#: Random draws are integers below this, which 32-bit and 64-bit arithmetic compute alike.
_MODULUS = 2**30


def hard_negatives(match: Match, loss: Array, *, ratio: float = 3.0, at_least: int = 0) -> Match:
    """Keep each image's negatives of highest loss and ignore the others, as SSD does.

    Ties go to the lower index. A loss that is not finite is never kept. Where it is NaN or positive
    infinity, `quality` becomes NaN, so that divergence stays visible.

    Args:
        match: Any assigner's result. Its positives stay as they are.
        loss: ``(..., N)``: each anchor's class loss.
        ratio: An image keeps this many negatives for each of its positives, rounded down.
        at_least: It keeps this many in any case. With 0, an image without objects adds no loss.

    Examples:
        >>> anchors = [[0, 0, 9, 9], [10, 0, 19, 9], [20, 0, 29, 9], [30, 0, 39, 9]]
        >>> match = ac.assign.max_iou(anchors, [[0, 0, 9, 9]])
        >>> ac.assign.hard_negatives(match, [5.0, 0.3, 0.1, 0.7], ratio=2).negative
        array([False,  True, False,  True])
    """
    _validate_match(match)
    _, loss = as_floats(match=match.quality[..., :0], loss=loss)
    check.validate_shape("loss", loss, match.index.shape, "one per anchor")
    ratio, min_count = (
        check.validate_non_negative("ratio", ratio),
        check.validate_count("at_least", at_least),
    )
    fields = _mine_negatives(match.index, match.ignored, match.quality, loss, ratio, min_count)
    return dataclasses.replace(match, **fields)


def sample(
    match: Match,
    *,
    seed: int | np.random.Generator,
    count: int = 256,
    positive_fraction: float = 0.5,
) -> Match:
    """Keep a random subset of each image's positives and negatives, as Faster R-CNN does.

    The others are ignored. Every positive of an image has the same chance, as has every negative.
    The draw is stratified: the candidates are split into equal strata from a random start, and each
    stratum gives one. A seed gives the same sample in every library and on every device, without
    synchronizing a GPU.

    Args:
        match: Any assigner's result.
        seed: A NumPy generator, which advances, or an integer that changes with each step.
        count: The number of anchors to keep in each image, if it has that many.
        positive_fraction: At most this share of `count` is positive. Negatives fill the rest.

    Examples:
        >>> match = ac.assign.max_iou(ac.anchors.points(64, [8]), [[0, 0, 8, 8]])
        >>> few = ac.assign.sample(match, seed=0, count=8)
        >>> int(few.positive.sum()), int(few.negative.sum())
        (1, 7)
    """
    _validate_match(match)
    count, size = check.validate_count("count", count), match.index.shape[-1]
    positive_count = int(
        count * check.validate_number("positive_fraction", positive_fraction, 0, 1)
    )
    counts = min(count, size), min(positive_count, size)
    fields = _sample_anchors(match.index, match.ignored, _draw_coefficients(seed), *counts)
    return dataclasses.replace(match, **fields)


def _validate_match(match: Match) -> None:
    if not isinstance(match, Match):
        raise TypeError(f"match must be an assigner's Match, got a {type(match).__name__}")


@planned_composite
def _mine_negatives(
    index: Array, ignored: Array, quality: Array, loss: Array, ratio: float, min_count: int
) -> dict[str, Array]:
    size = loss.shape[-1]
    positive_counts = primitives.map_reduce(_count_positive, values=[index], axis_count=1)
    bounds = float(min(min_count, size)), float(size)
    counts = primitives.map_rows(_compute_quota, values=[positive_counts, ratio, *bounds])
    masked = primitives.map_rows(_mask_loss, values=[loss, index, ignored])
    values = [index, quality, primitives.mark_largest(masked["loss"], counts), masked["finite"]]
    fields: dict[str, Array] = primitives.map_rows(_ignore_easy_negatives, values=values)
    return fields


@untraceable
def _draw_coefficients(seed: int | np.random.Generator) -> list[int]:
    source = seed if isinstance(seed, np.random.Generator) else check.validate_count("seed", seed)
    coefficients: list[int] = np.random.default_rng(source).integers(_MODULUS, size=4).tolist()
    return coefficients


@composite
def _sample_anchors(
    index: Array, ignored: Array, coefficients: list[int], count: int, positive_count: int
) -> dict[str, Array]:
    masks = primitives.map_rows(_classify_anchor, values=[index, ignored])
    totals = primitives.map_reduce(_count_anchor, values=list(masks.values()), axis_count=1)
    loop = Range((*index.shape[:-1], count)), Range(count)
    values = [*loop, totals["positive"][..., None], totals["negative"][..., None]]
    ranks = primitives.map_rows(_draw_ranks, values=[*values, count, positive_count, *coefficients])
    selected = [primitives.mark_nth_true(masks[name], ranks[name]) for name in masks]
    fields: dict[str, Array] = primitives.map_rows(_ignore_unselected, values=[index, *selected])
    return fields


def _count_positive(xp: Namespace, index: Column) -> Column:
    return xp.astype(index >= 0, xp.int64)


def _compute_quota(
    xp: Namespace, positive_count: Column, ratio: Column, min_count: Column, size: Column
) -> Column:
    quota = xp.floor(xp.astype(positive_count, ratio.dtype) * ratio)
    return xp.astype(xp.minimum(xp.maximum(quota, min_count), size), xp.int64)


def _mask_loss(xp: Namespace, loss: Column, index: Column, ignored: Column) -> dict[str, Column]:
    return {"loss": xp.where((index < 0) & ~ignored, loss, -math.inf), "finite": loss < math.inf}


def _ignore_easy_negatives(
    xp: Namespace, index: Column, quality: Column, selected: Column, finite: Column
) -> dict[str, Column]:
    return {"ignored": (index < 0) & ~selected, "quality": xp.where(finite, quality, math.nan)}


def _classify_anchor(_: Namespace, index: Column, ignored: Column) -> dict[str, Column]:
    return {"positive": index >= 0, "negative": (index < 0) & ~ignored}


def _count_anchor(xp: Namespace, positive: Column, negative: Column) -> dict[str, Column]:
    return {"positive": xp.astype(positive, xp.int64), "negative": xp.astype(negative, xp.int64)}


def _draw_ranks(
    xp: Namespace,
    position: Column,
    stratum: Column,
    positive_total: Column,
    negative_total: Column,
    count: Column,
    positive_count: Column,
    *coefficients: Column,
) -> dict[str, Column]:
    """Return the rank of the positive and of the negative that a stratum gives, or -1."""

    def draw_integer(key: Column) -> Column:
        """Hash by a random polynomial. Integer overflow does not change the remainder."""
        return functools.reduce(lambda total, term: total * key + term, coefficients) % _MODULUS

    def draw_rank(total: Column, quota: Column, stream: int) -> Column:
        size, stratum_count = xp.maximum(total, 1), xp.maximum(quota, 1)
        length, longer_count = size // stratum_count, size % stratum_count
        first = stratum * length + xp.minimum(stratum, longer_count)
        length = xp.where(stratum < longer_count, length + 1, length)
        start = draw_integer(4 * (position - stratum) + stream) % size
        offset = draw_integer(4 * position + stream + 2) // 64 % length  # low bits are periodic
        return xp.where(stratum < quota, (start + first + offset) % size, -1)

    positive_quota = xp.minimum(positive_total, positive_count)
    negative_quota = xp.minimum(negative_total, count - positive_quota)
    return {
        "positive": draw_rank(positive_total, positive_quota, 0),
        "negative": draw_rank(negative_total, negative_quota, 1),
    }


def _ignore_unselected(
    xp: Namespace, index: Column, positive: Column, negative: Column
) -> dict[str, Column]:
    return {"index": xp.where(positive, index, -1), "ignored": ~(positive | negative)}
