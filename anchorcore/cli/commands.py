"""The implementation of the commands. Each takes its parsed options and returns the exit code."""

import json
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from anchorcore.analysis import coverage
from anchorcore.cli import anchor_fitting, tables, terminal
from anchorcore.cli.detectors import Detector, create_detector
from anchorcore.cli.snippets import Snippet, create_snippet
from anchorcore.cli.tables import Outcome
from anchorcore.files import (
    InputError,
    Labels,
    SkippedWarning,
    check_output,
    read_labels,
    write_anchors,
    write_sample,
    write_text,
)
from anchorcore.yolo.anchor_set import AnchorSet
from anchorcore_backends.dispatch import engine

_MAX_CLASS_ROWS, _MAX_IMAGE_ROWS = 12, 5

#: With fewer objects, the array engine finishes before the compiled kernels have loaded.
_MIN_OBJECTS_TO_COMPILE = 2000

_READER_OPTIONS = (
    "format",
    "images",
    "image_sizes",
    "class_names",
    "split",
    "confidence",
    "keypoints",
    "track_ids",
    "voc_shift",
    "encoding",
)

#: A parameter name at the start of a library error that is also an option.
_LEADING_PARAMETER = re.compile(
    rf"^({'|'.join(_READER_OPTIONS)}|count|max_ratio|positive|recall_weight|seed"
    "|category_ids|iou_thresholds)"
    "(?= (must|does|needs) )"
)
#: A keyword argument in the library's hints, such as ``images=`` or ``format="voc"``.
_KEYWORD = re.compile(
    r"(?<= )(format|images|image_sizes|class_names|split|confidence|category_ids|encoding|strides)="
    r"""(?:"(\w+)"|\(([\d, ]+)\))?(?=[\s,;]|$)"""
)
_PHRASES = {
    "their (height, width)": "their WIDTHxHEIGHT",
    "keypoints=True": "--keypoints",
    "keypoints=False": "--polygons",
    "track_ids=True": "--track-ids",
    "track_ids=False": "--no-track-ids",
}


def run(command: str, args: SimpleNamespace) -> int:
    """Run a command of this module, and return its exit code."""
    functions = {"check": _run_check, "fit": _run_fit, "sample": _run_sample}
    return run_guarded(functions[command], args)


def run_guarded(command: Callable[[SimpleNamespace], int], args: SimpleNamespace) -> int:
    """Run `command`, and report invalid input or exhausted memory with exit code 2."""
    try:
        return command(args)
    except BrokenPipeError:  # the consumer closed the pipe, as `head` does; typer exits quietly
        raise
    except (ValueError, OSError) as error:
        terminal.print_diagnostic("error", _format_cli_error(error))
    except MemoryError:
        terminal.print_diagnostic("error", "out of memory: raise the limit, or use less data")
    return 2


def read_dataset(args: SimpleNamespace) -> Labels:
    """Read ``args.labels`` with the reader options that `args` has, and print the notes."""
    options = {name: getattr(args, name) for name in _READER_OPTIONS if hasattr(args, name)}
    with terminal.show_progress("Reading") as progress, warnings.catch_warnings():
        warnings.simplefilter("ignore", SkippedWarning)  # the notes repeat the warning
        data = read_labels(args.labels, progress=progress, **options)
    for note in data.notes:
        terminal.print_diagnostic("note", note)
    return data


def validate_report_path(path: Path | None) -> None:
    """Require that the value of ``--report``, if there is one, names an HTML file."""
    if path and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report must name an .html file, got {path}")


def _run_check(args: SimpleNamespace) -> int:
    detector = create_detector(args)
    data, inputs = _prepare_run(args, detector, [args.report])
    outcome = _compute_outcome(data, detector, "Assigning")
    result, summary = outcome.coverage, tables.format_check_summary(outcome)
    _write_report(args, [outcome], inputs, summary)
    if args.as_json:
        results = result.to_dict()
        if detector.counts_candidates:
            results["below_top_k"] = tables.count_below_top_k(result)
        _print_json(args, data, detector, **results)
    else:
        _print_outcomes(args, [outcome])
        terminal.print_table(tables.tabulate_levels(outcome))
        terminal.print_table(tables.tabulate_worst_images(outcome, _MAX_IMAGE_ROWS))
        terminal.print_text(f"\n{summary}", "bold")
    total = result.summary()
    if args.max_missed is not None and 100 * total.missed > args.max_missed * total.objects:
        missed = tables.format_percentage(total.missed, total.objects)
        message = f"no anchor for {missed}, over --max-missed {args.max_missed:g}%"
        terminal.print_diagnostic("failed", message)
        return 1
    return 0


def _run_fit(args: SimpleNamespace) -> int:
    detector = create_detector(args)
    anchor_fitting.validate_fit_options(detector, args)
    data, inputs = _prepare_run(args, detector, [args.report, args.output])
    wh = data.box_wh(detector.size, resize=detector.resize)
    if not wh.all(axis=1).any():
        raise InputError(f"{args.labels} has no box with an area, so there is nothing to fit")
    fitted = anchor_fitting.fit_detector(detector, wh, args)
    before = _compute_outcome(data, detector, "Before")
    after = _compute_outcome(data, fitted, "After")
    summary = tables.format_comparison(before.coverage, after.coverage)
    is_unchanged = False
    if not anchor_fitting.is_improvement(before.coverage, after.coverage, detector, args):
        shape_counts = {len(outcome.coverage.layout.wh) for outcome in (before, after)}
        if is_unchanged := args.count is None or len(shape_counts) == 1:
            after = before
            summary += "\nThe current anchors are better, so they are kept unchanged."
        else:
            summary += f"\nThe current anchors are better than these with -n {args.count}."
    snippet = create_snippet(after.detector, len(data.class_names))
    if args.output and isinstance(after.detector.anchors, AnchorSet):
        write_anchors(args.output, after.detector.anchors, inputs=inputs)
        terminal.print_diagnostic("wrote", args.output)
    _write_report(args, [before, after], inputs, summary, snippet)
    if args.as_json:
        _print_json(
            args,
            data,
            detector,
            anchors=anchor_fitting.get_anchor_values(after.detector),
            unchanged=is_unchanged,
            compatibility=snippet.compatibility,
            paste=snippet.text,
            before=before.coverage.to_dict(),
            after=after.coverage.to_dict(),
        )
    else:
        _print_outcomes(args, [before, after])
        terminal.print_text(f"\n{summary}", "bold")
        terminal.print_text(f"\n{snippet.compatibility}")
        terminal.print_text(f"\n{snippet.title}:\n", "bold")
        terminal.print_verbatim(snippet.text)
    return 0


def _run_sample(args: SimpleNamespace) -> int:
    write_sample(args.output)
    terminal.print_diagnostic("wrote", args.output)
    return 0


def _prepare_run(
    args: SimpleNamespace, detector: Detector, outputs: Sequence[Path | None]
) -> tuple[Labels, list[Path]]:
    """Validate the output paths, and return the labels and all input paths."""
    validate_report_path(args.report)
    output_paths = [path for path in outputs if path]
    if len({path.resolve() for path in output_paths}) < len(output_paths):
        raise InputError(f"--report and --output must differ, got {args.report} for both")
    for path in output_paths:
        check_output(path)

    data = read_dataset(args)
    for note in detector.notes:
        terminal.print_diagnostic("note", note)
    if data.crowd.all():
        images = tables.format_count(data.num_images, "image")
        raise InputError(f"{args.labels} has no objects in {images}")

    inputs = [args.labels, *data.sources, *filter(None, [detector.file])]
    for path in output_paths:
        check_output(path, inputs)
    return data, inputs


def _compute_outcome(data: Labels, detector: Detector, description: str) -> Outcome:
    skips_compilation = len(data.boxes) < _MIN_OBJECTS_TO_COMPILE
    skips_compilation = skips_compilation or detector.assigner in ("yolov5", "task_aligned")
    with (
        terminal.show_progress(description) as progress,
        engine("array") if skips_compilation else nullcontext(),
    ):
        result = coverage(
            data,
            detector.anchors,
            assigner=detector.assigner,
            input_size=detector.size,
            resize=detector.resize,
            progress=progress,
            **detector.options,
        )
    return Outcome(detector, result)


def _print_outcomes(args: SimpleNamespace, outcomes: Sequence[Outcome]) -> None:
    detector, result = outcomes[0]
    for line in (*tables.format_dataset(args.labels, result), *detector.format_settings()):
        terminal.print_text(tables.escape_unprintable(line))
    terminal.print_table(tables.tabulate_overview(outcomes))
    terminal.print_table(tables.tabulate_sizes(outcomes))
    if len((classes := tables.tabulate_classes(outcomes, _MAX_CLASS_ROWS)).rows) > 1:
        terminal.print_table(classes)


def _print_json(args: SimpleNamespace, data: Labels, detector: Detector, **results: Any) -> None:
    dataset = {
        "path": str(args.labels),
        "splits": list(data.splits),
        "images": data.num_images,
        "crowds": int(data.crowd.sum()),
        "skipped": dict(data.skipped),
        "notes": [*detector.notes, *data.notes],
    }
    document = {"dataset": dataset, "detector": detector.to_dict(), **results}
    terminal.print_verbatim(json.dumps(document, indent=2))


def _write_report(
    args: SimpleNamespace,
    outcomes: Sequence[Outcome],
    inputs: Sequence[Path],
    summary: str,
    snippet: Snippet | None = None,
) -> None:
    if args.report:
        from anchorcore.cli.report import render_coverage_report

        page = render_coverage_report(args.labels, outcomes, summary, snippet)
        write_text(args.report, page, inputs=inputs)
        terminal.print_diagnostic("wrote", args.report)


def _format_cli_error(error: Exception) -> str:
    """Replace the keyword arguments in a library error with the matching options."""

    def format_option(keyword: re.Match[str]) -> str:
        value = keyword[2] or (keyword[3] or "").replace(" ", "")
        return f"--{keyword[1].replace('_', '-')} {value}".rstrip()

    message = _LEADING_PARAMETER.sub(lambda name: f"--{name[1].replace('_', '-')}", str(error))
    if not getattr(error, "option", None):
        return message
    for python_phrase, cli_phrase in _PHRASES.items():
        message = message.replace(python_phrase, cli_phrase)
    return _KEYWORD.sub(format_option, message)
