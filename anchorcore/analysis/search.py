"""Local search for the rows of a score table that maximize the weighted column maxima."""

import numpy as np

from anchorcore_backends.arrays import Array


def optimize_by_swaps(table: Array, weights: Array, start: Array) -> tuple[float, Array]:
    """Replace one selected row at a time with the best row, until the objective stops improving.

    The objective is the weighted sum of each column's maximum over the selected rows.

    Args:
        table: ``(C, P)``, not negative.
        weights: ``(P,)``.
        start: Distinct rows. They stay distinct, since a repeated row adds nothing.

    Returns:
        The objective, and the selected rows.
    """
    selected, objective, slot, unchanged_count = start.copy(), 0.0, 0, 0
    while unchanged_count < len(selected):
        other_scores = table[np.delete(selected, slot)].max(axis=0, initial=0)
        # einsum, unlike BLAS, adds in the same order on any number of threads.
        values = np.einsum("cp,p->c", np.maximum(table, other_scores), weights)
        objective = max(objective, float(values[selected[slot]]))
        if values.max() > objective:
            objective, selected[slot], unchanged_count = float(values.max()), values.argmax(), 0
        slot, unchanged_count = (slot + 1) % len(selected), unchanged_count + 1
    return objective, selected
