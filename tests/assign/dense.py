"""The assigners as papers state them: one image, on objects x anchors matrices.

They share no code with the library. On NumPy they are the tests' oracle, and on torch the
benchmarks' peers. Each returns every anchor's object or -1, and its quality. `usable` is false for
predictions that are not finite, and there is at least one object.
"""

import math

import numpy as np
from array_api_compat import array_namespace


def find_smallest(x, k):
    """Return the indices of each row's k smallest values. Only NumPy orders ties."""
    k = min(k, x.shape[1])
    if isinstance(x, np.ndarray):
        return np.argsort(x, axis=1, kind="stable")[:, :k]
    return x.topk(k, largest=False).indices


def take_columns(x, columns):
    return x[array_namespace(x).arange(len(x))[:, None], columns]


def scatter_mask(like, columns, values):
    xp = array_namespace(like)
    mask = xp.zeros(like.shape, dtype=xp.bool)
    mask[xp.arange(len(like))[:, None], columns] = values
    return mask


def area(boxes):
    return (boxes[..., 2] - boxes[..., 0]).clip(0) * (boxes[..., 3] - boxes[..., 1]).clip(0)


def compute_extents(boxes, others, low, high):
    a, b = boxes[:, None], others
    return [(low(a[..., n + 2], b[:, n + 2]) - high(a[..., n], b[:, n])).clip(0) for n in (0, 1)]


def iou_and_union(boxes, others):
    xp = array_namespace(boxes)
    width, height = compute_extents(boxes, others, xp.minimum, xp.maximum)
    shared = width * height
    union = area(boxes)[:, None] + area(others) - shared
    return shared / union, union


def centers(boxes):
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def offsets(boxes, points):
    return [abs(points[:, n] - centers(boxes)[:, n, None]) for n in (0, 1)]


def is_within(boxes, points):
    return [
        (boxes[:, n, None] < points[:, n]) & (points[:, n] < boxes[:, n + 2, None]) for n in (0, 1)
    ]


def is_inside_or_rescued(boxes, grid, rescue):
    x, y = is_within(boxes, grid.centers)
    if rescue:
        dx, dy = offsets(boxes, grid.centers)
        x, y = x | (dx <= grid.strides[:, 0] / 2), y | (dy <= grid.strides[:, 1] / 2)
    return x & y


def is_near(boxes, grid, radius):
    dx, dy = offsets(boxes, grid.centers)
    return (dx < radius * grid.strides[:, 0]) & (dy < radius * grid.strides[:, 1])


def add_centerness(index, boxes, grid):
    xp, selected = array_namespace(boxes), boxes[index]
    offset, half = abs(grid.centers - centers(selected)), (selected[:, 2:] - selected[:, :2]) / 2
    inside = (selected[:, :2] < grid.centers) & (grid.centers < selected[:, 2:])
    half = xp.where(inside, half, grid.strides)
    ratios = (half - offset) / (half + offset)
    return index, xp.sqrt(xp.where(index >= 0, ratios[:, 0] * ratios[:, 1], 0.0))


def resolve_conflicts(is_selected, priority):
    """Give an anchor that several objects selected to the one of highest priority."""
    xp = array_namespace(is_selected)
    counts, first = is_selected.sum(0), xp.argmax(xp.astype(is_selected, xp.uint8), axis=0)
    return xp.where(counts > 1, xp.argmax(priority, axis=0), xp.where(counts > 0, first, -1))


def of_owner(matrix, index):
    xp = array_namespace(matrix)
    return xp.where(index >= 0, matrix[index, xp.arange(len(index))], 0.0)


def fcos(grid, boxes, usable=True, radius=1.5, rescue=True):
    """Levels must double in stride."""
    xp, (x, y), stride = array_namespace(boxes), grid.centers.T, grid.strides[:, 0]
    x1, y1, x2, y2 = boxes.T[..., None]
    farthest = xp.maximum(xp.maximum(x - x1, x2 - x), xp.maximum(y - y1, y2 - y))
    low = xp.where(stride == stride.min(), 0.0, 4 * stride)
    high = xp.where(stride == stride.max(), math.inf, 8 * stride)
    fits = (
        is_inside_or_rescued(boxes, grid, rescue)
        & is_near(boxes, grid, radius or math.inf)
        & usable
    )
    fits &= (low < farthest) & (farthest < high)
    index = xp.argmin(xp.where(fits, area(boxes)[:, None], math.inf), axis=0)
    return add_centerness(xp.where(fits.any(0), index, -1), boxes, grid)


def atss(grid, boxes, usable=True, top_k=9, rescue=True):
    xp, (dx, dy) = array_namespace(boxes), offsets(boxes, grid.centers)
    iou, distance = iou_and_union(boxes, grid.boxes)[0], dx * dx + dy * dy
    nearest = [find_smallest(distance[:, level.span], top_k) + level.start for level in grid.levels]
    nearest = xp.concat(nearest, axis=1)
    selected = take_columns(iou, nearest)
    threshold = xp.mean(selected, axis=1) + xp.std(selected, axis=1, correction=1)
    selected = xp.where(
        take_columns(is_inside_or_rescued(boxes, grid, rescue) & usable, nearest), selected, 0.0
    )
    if rescue:
        threshold = xp.minimum(threshold, xp.max(selected, axis=1))
    is_selected = scatter_mask(iou, nearest, (selected >= threshold[:, None]) & (selected > 0))
    return add_centerness(
        resolve_conflicts(is_selected, xp.where(is_selected, iou, 0.0)), boxes, grid
    )


def compute_ciou(boxes, others):
    xp, iou = array_namespace(boxes), iou_and_union(boxes, others)[0]
    width, height = compute_extents(boxes, others, xp.maximum, xp.minimum)
    dx, dy = offsets(boxes, centers(others))
    a, b = (xp.atan2(x[:, 2] - x[:, 0], x[:, 3] - x[:, 1]) for x in (boxes, others))
    v = 4 / math.pi**2 * (a[:, None] - b) ** 2
    return iou - (dx**2 + dy**2) / (width**2 + height**2) - v * v / (1 - iou + v + 1e-30)


def task_aligned(
    grid,
    boxes,
    labels,
    pred,
    probs,
    usable=True,
    top_k=10,
    alpha=0.5,
    beta=6.0,
    min_size=16.0,
    max_positives=None,
):
    xp, middle = array_namespace(boxes), centers(boxes)
    low, high = middle - min_size / 2, middle + min_size / 2
    grown = xp.concat([xp.minimum(boxes[:, :2], low), xp.maximum(boxes[:, 2:], high)], axis=1)
    x, y = is_within(grown, grid.centers)
    fit = xp.where(x & y & usable, compute_ciou(boxes, pred).clip(0), 0.0)
    alignment = xp.where(fit > 0, probs.T[labels] ** alpha * fit**beta, 0.0)
    best = find_smallest(-alignment, top_k)
    index = resolve_conflicts(scatter_mask(fit, best, take_columns(alignment, best) > 0), fit)
    owned = index == xp.arange(len(boxes))[:, None]
    if max_positives:
        owned &= scatter_mask(fit, find_smallest(-alignment * owned, max_positives), True)
        index = xp.where(owned.any(0), index, -1)
    peaks = [xp.max(x * owned, axis=1, keepdims=True) for x in (fit, alignment)]
    return index, of_owner(alignment * peaks[0] / (peaks[1] + 1e-9), index)


def simota(
    grid,
    boxes,
    labels,
    pred,
    probs,
    usable=True,
    radius=2.5,
    top_k=10,
    iou_weight=3.0,
    class_weight=1.0,
    inside_test=True,
):
    """Like its authors, work on the candidates only; unlike them, sum over the classes once."""
    xp, (x, y), close = (
        array_namespace(boxes),
        is_within(boxes, grid.centers),
        is_near(boxes, grid, radius),
    )
    around, central = ((x & y | close), x & y & close) if inside_test else (close, close)
    (columns,), present = xp.nonzero(around.any(0) & usable), around.any(1)[:, None]
    index, quality = xp.full(len(pred), -1), xp.zeros(len(pred), dtype=pred.dtype)
    if len(columns):
        iou, probs = iou_and_union(boxes, pred[columns])[0], probs[columns]
        if_false = -xp.log(1 - probs).clip(-100)
        entropy = if_false.sum(1) - if_false.T[labels] - xp.log(probs.T[labels]).clip(-100)
        cost = class_weight * entropy - iou_weight * xp.log(iou + 1e-7)
        cost = xp.where(central[:, columns], cost, cost + 1e5)
        counts = xp.floor(take_columns(iou, find_smallest(-iou, top_k)).sum(1)).clip(1)
        lowest_cost = find_smallest(cost, top_k)
        is_selected = scatter_mask(
            cost, lowest_cost, (xp.arange(lowest_cost.shape[1]) < counts[:, None]) & present
        )
        index[columns] = resolve_conflicts(is_selected, xp.where(present, -cost, -math.inf))
        quality[columns] = of_owner(iou, index[columns])
    return index, quality
