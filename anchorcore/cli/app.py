"""The commands and their options."""

import importlib.metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from anchorcore.cli import compilation, option_parsers

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help fits 80 columns, and needs no rich
    context_settings={"help_option_names": ["-h", "--help"]},
)

_PRESETS = "yolov5, yolov3, yolo11, yolo26, retinanet, faster-rcnn, ssd300, atss, fcos"


def _create_list_option(text: str) -> Any:
    return Option(help=text, parser=option_parsers.parse_numbers, metavar="A,B,...")


Labels = Annotated[
    Path,
    Argument(
        metavar="LABELS",
        help="COCO JSON, VOC XML, a YOLO directory or data.yaml, DOTA, or a line per image.",
    ),
]

# The detector. The defaults follow --anchors.
Size = Annotated[
    Any,
    Option(
        help="The network's input: 640, or width x height as in 640x384.",
        parser=option_parsers.parse_input_size,
        metavar="SIZE",
    ),
]
Resize = Annotated[
    Literal["letterbox", "stretch", "shortest_edge"] | None,
    Option(help="How an image is fitted to the input."),
]
Assigner = Annotated[
    Literal["max_iou", "atss", "fcos", "yolov3", "yolov5"] | None,
    Option(help="The rule that assigns anchors to objects."),
]
Convention = Annotated[
    Literal["torchvision", "mmdet", "detectron2"] | None,
    Option(help="Whose RetinaNet, Faster R-CNN or SSD: by default torchvision's."),
]
Strides = Annotated[Any, _create_list_option("Each level's stride.")]
Scales = Annotated[Any, _create_list_option("A pyramid's sizes, in strides.")]
Ratios = Annotated[Any, _create_list_option("A pyramid's heights over widths.")]
Positive = Annotated[
    float | None, Option(help="max_iou: the IoU that makes an anchor positive.", metavar="IOU")
]
MaxRatio = Annotated[
    float | None, Option(help="yolov5: the limit on side ratios, anchor_t.", metavar="RATIO")
]

# The reader.
Format = Annotated[
    Literal["coco", "voc", "yolo", "list", "dota"] | None,
    Option(help="The labels' format, if a directory holds several."),
]
Split = Annotated[
    str | None,
    Option(
        help="Read one split: of a data.yaml, of VOC's ImageSets, or a subdirectory.",
        metavar="NAME",
    ),
]
Images = Annotated[
    Path | None, Option(help="The image files, if not in a standard location.", metavar="DIRECTORY")
]
ImageSizes = Annotated[
    Any,
    Option(
        help="For images of unknown size: width x height as in 1280x720, or labels with sizes.",
        parser=option_parsers.parse_image_sizes,
        metavar="SIZE|PATH",
    ),
]
ClassNames = Annotated[
    Path | None, Option(help="A file with one class name on each line.", metavar="FILE")
]
Confidence = Annotated[
    Literal["last", "second"] | None,
    Option(help="The column of YOLO rows that holds a confidence."),
]
Keypoints = Annotated[
    bool | None,
    Option(
        "--keypoints/--polygons",
        help="What long YOLO rows hold, if no data.yaml says.",
        show_default=False,
    ),
]
TrackIds = Annotated[
    bool | None,
    Option(
        "--track-ids/--no-track-ids",
        help="Whether YOLO rows end with a track id.",
        show_default=False,
    ),
]
Encoding = Annotated[
    str, Option(help="The encoding of the text files, such as gbk or cp1252.", metavar="NAME")
]
VocShift = Annotated[bool, Option("--voc-shift", help="Treat VOC coordinates as 1-based.")]

# The results.
Json = Annotated[bool, Option("--json", help="Print all results as JSON.")]
Report = Annotated[
    Path | None, Option(help="Also write a self-contained HTML page.", metavar="FILE")
]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"anchorcore {importlib.metadata.version('anchorcore')}")
        raise typer.Exit


@app.callback()
def _define_program(
    version: Annotated[
        bool, Option("--version", help="Show the version and exit.", callback=_print_version)
    ] = False,
) -> None:
    """Find the objects that anchors never train, fit better anchors, and evaluate detections.

    \b
    Try it:
      anchorcore sample harbor.json
      anchorcore check harbor.json --anchors yolov5
      anchorcore fit harbor.json
    """  # noqa: D301


@app.command()
def check(
    labels: Labels,
    anchors: Annotated[
        str,
        Option(help=f"{_PRESETS}, or a file of YOLO anchors.", metavar="NAME|FILE"),
    ],
    size: Size = None,
    as_json: Json = False,
    report: Report = None,
    max_missed: Annotated[
        float | None,
        Option(
            help="Exit with 1 if a larger share of the objects has no anchor.",
            parser=option_parsers.parse_percentage,
            metavar="PERCENT",
        ),
    ] = None,
    resize: Resize = None,
    assigner: Assigner = None,
    convention: Convention = None,
    strides: Strides = None,
    scales: Scales = None,
    ratios: Ratios = None,
    positive: Positive = None,
    max_ratio: MaxRatio = None,
    format: Format = None,
    split: Split = None,
    images: Images = None,
    image_sizes: ImageSizes = None,
    class_names: ClassNames = None,
    confidence: Confidence = None,
    keypoints: Keypoints = None,
    track_ids: TrackIds = None,
    voc_shift: VocShift = False,
    encoding: Encoding = "utf-8",
) -> None:
    """Find the objects that get no anchor.

    Runs the detector's own assignment over the whole dataset. The detector's settings follow
    --anchors unless they are given.
    """
    _run_command("check", locals())


@app.command()
def fit(
    labels: Labels,
    count: Annotated[
        int | None,
        Option(
            "--count",
            "-n",
            help="Anchors in all for YOLO, and per cell for a pyramid. By default as many as now.",
            metavar="N",
            min=1,
        ),
    ] = None,
    anchors: Annotated[
        str,
        Option(
            help="The anchors to improve on: yolov5, yolov3, retinanet, faster-rcnn, or a "
            "file of YOLO anchors.",
            metavar="NAME|FILE",
        ),
    ] = "yolov5",
    size: Size = None,
    metric: Annotated[
        Literal["ratio", "iou"] | None,
        Option(help="What YOLO anchors maximize: by default ratio for yolov5's rule, else iou."),
    ] = None,
    recall_weight: Annotated[
        float | None,
        Option(
            help="For YOLO anchors: the cost of missing an object, where a perfect fit earns 1. "
            "By default 10.",
            metavar="COST",
        ),
    ] = None,
    seed: Annotated[int, Option(help="The random seed of the search.", metavar="N")] = 0,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Also write YOLO anchors to a file.", metavar="FILE"),
    ] = None,
    as_json: Json = False,
    report: Report = None,
    resize: Resize = None,
    assigner: Assigner = None,
    convention: Convention = None,
    strides: Strides = None,
    scales: Scales = None,
    ratios: Ratios = None,
    positive: Positive = None,
    max_ratio: MaxRatio = None,
    format: Format = None,
    split: Split = None,
    images: Images = None,
    image_sizes: ImageSizes = None,
    class_names: ClassNames = None,
    confidence: Confidence = None,
    keypoints: Keypoints = None,
    track_ids: TrackIds = None,
    voc_shift: VocShift = False,
    encoding: Encoding = "utf-8",
) -> None:
    """Fit anchors to a dataset, ready to paste.

    Compares them with --anchors, by the detector's own assignment. The detector's settings follow
    --anchors unless they are given.
    """
    _run_command("fit", locals())


@app.command("eval")
def evaluate_files(
    labels: Labels,
    detections: Annotated[
        Path,
        Argument(
            metavar="DETECTIONS",
            help="COCO results, a directory of YOLO rows with confidences, or DOTA result files.",
        ),
    ],
    protocol: Annotated[
        Literal["coco", "voc07", "voc12", "dota"], Option(help="The rules of the evaluation.")
    ] = "coco",
    as_json: Json = False,
    report: Report = None,
    max_detections: Annotated[
        int | None,
        Option(
            help="The limit per image and class: by default 100 for coco, else none.",
            metavar="N",
            min=1,
        ),
    ] = None,
    iou_thresholds: Annotated[
        Any, _create_list_option("By default 0.5 to 0.95 for coco, else 0.5.")
    ] = None,
    upright: Annotated[
        bool, Option("--upright", help="Compare the upright boxes around oriented ones.")
    ] = False,
    category_ids: Annotated[
        Any,
        Option(
            help="Each class's category_id in COCO results, if it differs from the labels'.",
            parser=option_parsers.parse_category_ids,
            metavar="A,B,...|A-B",
        ),
    ] = None,
    format: Format = None,
    split: Split = None,
    images: Images = None,
    image_sizes: ImageSizes = None,
    class_names: ClassNames = None,
    confidence: Confidence = None,
    keypoints: Keypoints = None,
    track_ids: TrackIds = None,
    voc_shift: VocShift = False,
    encoding: Encoding = "utf-8",
) -> None:
    """Compute the average precision of detections.

    --confidence and --track-ids describe DETECTIONS, --keypoints and --encoding both arguments,
    and the other reader options LABELS.
    """
    args = SimpleNamespace(**locals())
    from anchorcore.cli import commands, evaluation

    raise typer.Exit(commands.run_guarded(evaluation.run_evaluation, args))


@app.command()
def sample(
    output: Annotated[Path, Argument(metavar="FILE", help="A new JSON file.")] = Path(
        "harbor.json"
    ),
) -> None:
    """Write a tiny generated dataset to try the commands on."""
    _run_command("sample", locals())


app.command("compile")(compilation.compile_loops)


def _run_command(command: str, arguments: dict[str, Any]) -> None:
    from anchorcore.cli import commands

    raise typer.Exit(commands.run(command, SimpleNamespace(**arguments)))
