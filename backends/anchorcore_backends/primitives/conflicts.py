"""Gives each row one column, from the candidate rows that the columns list."""

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.primitives.batching import prepare_batch
from anchorcore_backends.primitives.search import prepare_search
from anchorcore_backends.results import Assignment, Lookup, Resolution, TopK


def resolve_conflicts(
    priority: Formula,
    score: Formula,
    a: Array,
    b: Array,
    *params: float,
    candidates: Array,
    lookup: Lookup | None = None,
    listed_only: bool = False,
    limit: int | None = None,
) -> Resolution:
    """Give a row that one column lists to that column, and others to the highest `priority`.

    Args:
        priority: A formula of two rows, as in `search`. Ties go to the lower column.
        score: A formula of the same arguments, evaluated for each row and its column. In the
            results, values of either formula that are negative or NaN count as 0.
        a: The rows.
        b: The columns.
        params: The numbers that both formulas take.
        candidates: ``(..., M, k)``: each column's distinct rows, and -1 in unused entries.
        lookup: An entry for both formulas.
        listed_only: Only the columns that list a row compete for it, and even a single one needs
            a `priority` above the outside value. Otherwise all columns compete.
        limit: After that, each column keeps at most this many rows: those of highest `score`,
            then of lowest index.
    """
    engine, operands, lists, batch = prepare_search(a, b, lookup, candidates)
    result = engine.resolve_conflicts(*operands, lists, priority, score, params, listed_only, limit)
    return Resolution(*map(batch.restore, result))


def match_one_to_one(top: TopK, row_count: int) -> Assignment:
    """Pair rows and columns one to one by descending value, among the pairs of `find_top_k`.

    Ties go to the lower row, then the lower column.
    """
    engine, (values, index), batch = prepare_batch(top, (2, 2))
    return Assignment(*map(batch.restore, engine.match_one_to_one(values, index, row_count)))
