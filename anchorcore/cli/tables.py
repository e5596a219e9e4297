"""Coverage results as plain-text sentences and tables, for the terminal and the report."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from anchorcore.analysis.results import Coverage, Group
from anchorcore.cli.detectors import TASK_ALIGNED_TOP_K, Detector

type Column = tuple[str, Callable[[Group], str]]


class Table(NamedTuple):
    """Rows of a name followed by formatted values."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    footnote: str = ""
    groups: Sequence[Group] = ()  # the statistics of each row, if the rows are groups of objects


class Outcome(NamedTuple):
    """A detector and its coverage of the dataset."""

    detector: Detector
    coverage: Coverage


def escape_unprintable(text: object) -> str:
    """Escape control characters, which a terminal would interpret."""
    return "".join(c if c.isprintable() or c == "\u3000" else ascii(c)[1:-1] for c in str(text))


def format_count(count: int, noun: str) -> str:
    """Return ``1 image`` or ``1,200 images``."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def format_percentage(count: int, total: int) -> str:
    """Return a count with its percentage, which is never rounded to 0% or 100%."""
    if not count:
        return "0"
    percent = 100 * count / total
    text = "<0.1" if percent < 0.1 else ">99.9" if 99.9 < percent < 100 else f"{percent:.1f}"
    return f"{count:,} ({text}%)"


def format_dataset(name: object, coverage: Coverage) -> list[str]:
    """Describe the dataset's size and the splits that were read."""
    data = coverage.data
    class_count = sum(group.objects > 0 for group in coverage.by_class())
    counts = {"image": data.num_images, "object": len(coverage.wh), "class": class_count}
    if crowd_count := int(data.crowd.sum()):
        counts["crowd region"] = crowd_count
    summary = ", ".join(format_count(count, noun) for noun, count in counts.items())
    splits = ", ".join(data.splits) or "none named, so all labels were read"
    hint = " (--split selects one)" if len(data.splits) > 1 else ""
    return [escape_unprintable(x) for x in (f"{name}: {summary}", f"Splits: {splits}{hint}")]


def count_below_top_k(coverage: Coverage) -> int:
    """Count the objects with fewer candidate points than task-aligned assignment selects."""
    return int((coverage.positives < TASK_ALIGNED_TOP_K).sum())


def format_check_summary(outcome: Outcome) -> str:
    """State the main results of `check`."""
    total = outcome.coverage.summary()
    objects = format_count(total.objects, "object")
    missed, rescued = (format_percentage(n, total.objects) for n in (total.missed, total.rescued))
    if outcome.detector.counts_candidates:
        below = format_percentage(count_below_top_k(outcome.coverage), total.objects)
        return (
            f"{below} of {objects} have fewer than {TASK_ALIGNED_TOP_K} candidate points.\n"
            f"{rescued} contain no point, and get candidates only by enlargement to min_size."
        )
    lines = [
        f"No anchor trains on {missed} of {objects}."
        if total.missed
        else "Every object gets an anchor."
    ]
    return "\n".join(lines + [f"Only rescue gives one to {rescued}."] * bool(total.rescued))


def format_comparison(current: Coverage, fitted: Coverage) -> str:
    """State the main results of `fit`."""
    before, after = current.summary(), fitted.summary()
    objects = format_count(after.objects, "object")
    text = (
        f"The fitted anchors miss {after.missed:,} of {objects}, against {before.missed:,} before."
    )
    if before.rescued or after.rescued:
        text += f"\nThey need rescue for {after.rescued:,}, against {before.rescued:,}."
    return text


def tabulate_overview(outcomes: Sequence[Outcome]) -> Table:
    """List the statistics of the whole dataset, with a column for each outcome."""
    detector, results = outcomes[0].detector, [outcome.coverage for outcome in outcomes]
    mean_name = "Candidate points" if detector.counts_candidates else "Positive anchors"
    columns = _select_columns(detector, f"{mean_name} per object", "Mean best IoU")
    rows = [[name, *(format_cell(x.summary()) for x in results)] for name, format_cell in columns]
    if detector.counts_candidates:
        cells = (format_percentage(count_below_top_k(x), len(x.wh)) for x in results)
        rows.append([f"Fewer than {TASK_ALIGNED_TOP_K} candidates", *cells])
    if detector.has_shapes:
        unused = [[shape.positives == 0 for shape in x.by_shape()] for x in results]
        rows += [
            ["Best possible recall", *(f"{x.best_possible_recall:.4f}" for x in results)],
            ["Anchors above threshold", *(f"{x.anchors_above_threshold:.2f}" for x in results)],
            ["Fitness", *(f"{x.fitness:.4f}" for x in results)],
            ["Unused anchor shapes", *(f"{sum(mask)} of {len(mask)}" for mask in unused)],
        ]
    return Table("Overall", ["", "Before", "After"] if len(outcomes) > 1 else ["", ""], rows)


def tabulate_sizes(outcomes: Sequence[Outcome]) -> Table:
    """Group the statistics by the objects' size in the network's input."""
    return _tabulate_groups("By size", "Pixels", outcomes, Coverage.by_size, None)


def tabulate_classes(outcomes: Sequence[Outcome], max_rows: int | None = None) -> Table:
    """Group the statistics by class, with the most missed objects first."""
    return _tabulate_groups("By class", "Class", outcomes, Coverage.by_class, max_rows)


def tabulate_levels(outcome: Outcome) -> Table:
    """List the positives of each feature map, and its shapes that have none."""
    rows, all_shapes = [], outcome.coverage.by_shape()
    for level in outcome.coverage.by_level():
        shapes = [shape for shape in all_shapes if shape.level == level.level]
        unused = [f"{x.width:.0f}x{x.height:.0f}" for x in shapes if not x.positives]
        unused_text = " ".join(unused) if len(unused) <= 3 else f"{len(unused)} of {len(shapes)}"
        stride = "x".join(f"{step:.4g}" for step in dict.fromkeys(reversed(level.stride or ())))
        counts = f"{level.objects:,}", f"{level.positives:,}"
        unused_anchors = format_percentage(level.unused, level.anchors)
        rows.append([stride, *counts, unused_anchors, unused_text or "0"])
    positives = _get_count_heading(outcome.detector)
    header = ["Stride", "Objects", positives, "Unused anchors", "Unused shapes"]
    width = len(header) if outcome.detector.has_shapes else -1
    return Table("By level", header[:width], [row[:width] for row in rows])


def tabulate_worst_images(outcome: Outcome, count: int) -> Table:
    """List the images with the most missed objects."""
    header = ["Image", "Objects", "No anchor", "Only by rescue"]
    width = len(header) if outcome.detector.has_rescue else -1
    rows = [
        [escape_unprintable(x.name), f"{x.objects:,}", f"{x.missed:,}", f"{x.rescued:,}"]
        for x in outcome.coverage.worst_images(count)
    ]
    return Table("Worst images", header[:width], [row[:width] for row in rows])


def _get_count_heading(detector: Detector) -> str:
    return "Candidates" if detector.counts_candidates else "Positives"


def _select_columns(detector: Detector, count_heading: str, iou_heading: str) -> list[Column]:
    """Return the columns of group statistics that apply to `detector`."""
    columns: list[Column] = [("No anchor", lambda x: format_percentage(x.missed, x.objects))]
    if detector.has_rescue:
        columns.append(("Only by rescue", lambda x: format_percentage(x.rescued, x.objects)))
    columns.append((count_heading, lambda x: f"{x.mean_positives:.1f}"))
    if detector.has_shapes:
        columns.append((iou_heading, lambda x: f"{x.mean_best_iou:.2f}"))
    return columns


def _tabulate_groups(
    title: str,
    name_heading: str,
    outcomes: Sequence[Outcome],
    aggregate: Callable[[Coverage], list[Group]],
    max_rows: int | None,
) -> Table:
    detector = outcomes[0].detector
    all_entries = zip(*(aggregate(outcome.coverage) for outcome in outcomes), strict=True)
    entries = [groups for groups in all_entries if groups[0].objects]  # a group per outcome
    if aggregate is Coverage.by_class:
        entries.sort(key=lambda x: (-x[-1].missed, -x[-1].rescued, -x[0].missed))
    columns = _select_columns(detector, _get_count_heading(detector), "Best IoU")
    if len(outcomes) == 1:
        header = [heading for heading, _ in columns]
    else:  # only the counts, for each outcome
        columns = columns[: 1 + detector.has_rescue]
        header = [f"{heading}\n{stage}" for heading, _ in columns for stage in ("before", "after")]
        if len(columns) > 1:
            columns = [("", lambda x: f"{x.missed:,}"), ("", lambda x: f"{x.rescued:,}")]
    rows = [
        [
            escape_unprintable(groups[0].name),
            f"{groups[0].objects:,}",
            *(format_cell(group) for _, format_cell in columns for group in groups),
        ]
        for groups in entries[:max_rows]
    ]
    omitted_count = len(entries) - len(rows)
    footnote = (
        f"and {omitted_count:,} more, which --json and --report list" if omitted_count else ""
    )
    last_groups = [groups[-1] for groups in entries[:max_rows]]
    return Table(title, [name_heading, "Objects", *header], rows, footnote, last_groups)
