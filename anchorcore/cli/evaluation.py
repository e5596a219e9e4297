"""The ``eval`` command."""

import json
import os
import warnings
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

from anchorcore.cli import commands, terminal
from anchorcore.cli.tables import Table, escape_unprintable
from anchorcore.files import (
    InputError,
    Labels,
    SkippedWarning,
    check_output,
    read_detections,
    write_text,
)
from anchorcore.metrics import EvaluationResult, charts, evaluate_detections
from anchorcore.metrics.protocols import create_protocol
from anchorcore_backends.dispatch import engine

#: With fewer detections, the array engine finishes before the compiled loops have loaded.
_MIN_DETECTIONS_TO_COMPILE = 200_000
_MAX_CLASS_ROWS = 100
_CONFUSION_SETTINGS = {"score_threshold": 0.25, "iou_threshold": 0.5}


def run_evaluation(args: SimpleNamespace) -> int:
    """Evaluate ``args.detections`` against ``args.labels``, and return the exit code."""
    settings = {"max_detections": args.max_detections, "iou_thresholds": args.iou_thresholds}
    create_protocol(args.protocol, **settings)  # validates the options before the files are read
    if args.report:
        commands.validate_report_path(args.report)
        check_output(args.report)
    ground_truth = _read_ground_truth(args)
    detections = _read_detections(args, ground_truth)
    inputs = [args.labels, args.detections, *ground_truth.sources, *detections.sources]
    is_small = len(detections.boxes) < _MIN_DETECTIONS_TO_COMPILE
    with engine("array") if is_small else nullcontext():
        with terminal.show_progress("Evaluating") as progress:
            result = evaluate_detections(
                detections,
                ground_truth,
                protocol=args.protocol,
                rotated=False if args.upright else None,
                progress=progress,
                **settings,
            )
        if not result.object_counts.any():
            raise InputError(f"{args.labels} has no objects that {args.protocol} counts")
        for note in result.notes:
            terminal.print_diagnostic("note", note)
        if args.report:
            page = _render_report(args, result, ground_truth, detections)
            write_text(args.report, page, inputs=inputs)
            terminal.print_diagnostic("wrote", args.report)
    if args.as_json:
        notes = [*ground_truth.notes, *detections.notes, *result.notes]
        terminal.print_verbatim(json.dumps(result.to_dict() | {"notes": notes}, indent=2))
    else:
        terminal.print_text(result.format_heading())
        terminal.print_table(_tabulate_classes(result, _MAX_CLASS_ROWS))
        terminal.print_table(_tabulate_stats(result))
    return 0


def _read_ground_truth(args: SimpleNamespace) -> Labels:
    options = vars(args) | {"confidence": None, "track_ids": None}
    if args.labels.suffix.lower() == ".json":  # --keypoints then describes only the detections
        options["keypoints"] = None
    return commands.read_dataset(SimpleNamespace(**options))


def _read_detections(args: SimpleNamespace, ground_truth: Labels) -> Labels:
    with terminal.show_progress("Reading detections") as progress, warnings.catch_warnings():
        warnings.simplefilter("ignore", SkippedWarning)  # the notes repeat the warning
        detections = read_detections(
            args.detections,
            ground_truth=ground_truth,
            category_ids=args.category_ids,
            confidence=args.confidence,
            keypoints=args.keypoints,
            track_ids=args.track_ids,
            encoding=args.encoding,
            progress=progress,
        )
    for note in detections.notes:
        terminal.print_diagnostic("note", note)
    return detections


def _tabulate_stats(result: EvaluationResult) -> Table:
    return Table("Summary", ["", ""], result.format_stats())


def _tabulate_classes(result: EvaluationResult, limit: int | None = None) -> Table:
    header, *rows = result.format_class_table()
    footnote = (
        f"Precision, recall and F1 are at IoU {result.iou_thresholds[0]:g}, for scores from "
        "Min score, which gives the best F1."
    )
    if limit is not None and len(rows) > limit:
        footnote += f" --json and --report also have the other {len(rows) - limit:,} classes."
    rows = [[escape_unprintable(name), *cells] for name, *cells in rows[:limit]]
    return Table("By class", header, rows, footnote)


def _render_report(
    args: SimpleNamespace, result: EvaluationResult, ground_truth: Labels, detections: Labels
) -> str:
    from anchorcore.cli.report import render_template, strip_local_paths

    def get_name(path: Path) -> str:
        return Path(os.path.abspath(path)).name  # noqa: PTH100

    matrix = result.compute_confusion_matrix(**_CONFUSION_SETTINGS)
    return render_template(
        "evaluation_report.html",
        labels_name=get_name(args.labels),
        detections_name=get_name(args.detections),
        result=result,
        notes=[
            *(strip_local_paths(note, args.labels) for note in ground_truth.notes),
            *(strip_local_paths(note, args.detections) for note in detections.notes),
            *result.notes,
        ],
        stats=_tabulate_stats(result),
        classes=_tabulate_classes(result),
        curves=charts.create_curve_chart(result),
        matrix=charts.create_matrix_chart(result, matrix),
        **_CONFUSION_SETTINGS,
    )
