"""Obvious versions of YOLO's rules, which share no code with the library."""

import numpy as np

from tests import naive


def v5_pairs(xp, level_wh, strides, image_size, boxes, max_ratio=4.0):
    """Test every object against every anchor and cell, on NumPy or torch.

    Returns a (B, G, A, rows, columns) mask for each level.
    """
    masks, wh = [], boxes[..., 2:] - boxes[..., :2]
    for anchors, (step_y, step_x) in zip(level_wh, strides, strict=True):
        ratio = wh[..., None, :] / xp.asarray(anchors, dtype=boxes.dtype)
        fits = ((ratio < max_ratio) & (ratio > 1 / max_ratio)).all(-1)

        def mark_axis(axis, step, size):
            position = ((boxes[..., axis] + boxes[..., axis + 2]) / 2 / step)[..., None]
            count = int(-(-size // step))
            cell, center_cell = xp.arange(count), xp.floor(position).clip(0, count - 1)
            before = (cell == center_cell - 1) & (position - center_cell < 0.5) & (position > 1)
            return cell == center_cell, before | (
                (cell == center_cell + 1) & (position - center_cell > 0.5) & (count - position > 1)
            )

        column, side = mark_axis(0, step_x, image_size[1])
        row, above = mark_axis(1, step_y, image_size[0])
        cells = row[..., None] & (column | side)[..., None, :]
        cells = cells | (above[..., None] & column[..., None, :])
        masks.append(fits[..., None, None] & cells[:, :, None])
    return masks


def v3_pairs(anchors, image_size, boxes):
    """Return the (B, G, N) mask of rows ordered by level, row, column, anchor."""
    used = [number for mask in anchors.masks for number in mask]
    shapes = np.pad(anchors.wh[used], [(0, 0), (2, 0)]).astype(boxes.dtype)
    levels = [
        np.zeros((*boxes.shape[:2], *grid, len(mask)), bool)
        for grid, mask in zip(anchors.grids(image_size), anchors.masks, strict=True)
    ]
    for position in np.ndindex(boxes.shape[:2]):
        box = boxes[position]
        if not (naive.finite(box) and naive.area(box) > 0):
            continue
        best = used[naive.iou(np.pad(box[2:] - box[:2], (2, 0))[None], shapes).argmax()]
        for level, mask, step in zip(levels, anchors.masks, anchors.steps, strict=True):
            center = (box[[1, 0]] + box[[3, 2]]) / 2 / step
            row, column = np.clip(np.floor(center), 0, np.array(level.shape[2:4]) - 1).astype(int)
            level[position][row, column] = np.equal(mask, best)
    return np.concatenate([level.reshape(*boxes.shape[:2], -1) for level in levels], -1)


def v5_listed(torch, level_wh, strides, image_size, boxes, labels, max_ratio=4.0):
    """Test every object against every anchor, then list cells, as training code on torch does.

    Returns the rows (image, level, anchor, row, column, label), their offsets and anchor sizes.
    """
    moves, parts = torch.tensor([[0, 0], [-1, 0], [0, -1], [1, 0], [0, 1]]), []
    centers, sizes = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
    for level, (wh, stride) in enumerate(zip(level_wh, strides, strict=True)):
        ratio = sizes[:, :, None] / wh
        fits = torch.maximum(ratio, 1 / ratio).amax(-1) < max_ratio
        image, item, anchor = fits.nonzero(as_tuple=True)
        position, grid = centers[image, item] / stride, torch.tensor(image_size[::-1]) / stride
        center_cell = position.floor()
        before, after = (
            (position - center_cell < 0.5) & (position > 1),
            (position - center_cell > 0.5) & (grid - position > 1),
        )
        is_selected = torch.cat([torch.ones_like(before[:, :1]), before, after], 1)
        pair, move = is_selected.nonzero(as_tuple=True)
        image, item, anchor, cell = (
            image[pair],
            item[pair],
            anchor[pair],
            center_cell[pair] + moves[move],
        )
        column, row = cell.long().T
        indices = [image, torch.full_like(image, level), anchor, row, column, labels[image, item]]
        offsets = torch.cat([position[pair] - cell, sizes[image, item] / stride], 1)
        parts.append((torch.stack(indices, 1), offsets, wh[anchor] / stride))
    return [torch.cat(part) for part in zip(*parts, strict=True)]


def assert_same_list(targets, indices, offsets, anchor_wh):
    """Compare `yolo.Targets` with the results of `v5_listed`, in any order."""
    ours = np.column_stack([targets.image, targets.cell, targets.labels, *targets[-2:]])
    theirs = np.column_stack([indices, offsets, anchor_wh])
    ours, theirs = (x[np.lexsort(x.T[::-1])] for x in (ours, theirs))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
