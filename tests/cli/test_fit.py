import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from anchorcore.cli import anchor_fitting
from anchorcore.files import write_sample


@pytest.mark.parametrize("name", ["new.yaml", "new.cfg", "new.txt"])
def test_written_anchors_reproduce_fit_result(run_cli, name):
    fitted = run_cli("fit harbor.json -n 9 --size 640 --json -o", name).json
    assert (fitted["before"]["missed"], fitted["after"]["missed"]) == (82, 0)
    checked = run_cli("check harbor.json --assigner yolov5 --json --anchors", name).json
    assert {key: checked[key] for key in fitted["after"]} == fitted["after"]
    pasted = yaml.safe_load(fitted["paste"])["anchors"]
    assert np.reshape(pasted, (9, 2)).tolist() == fitted["anchors"]["wh"]
    assert run_cli("fit harbor.json").out.endswith(fitted["paste"])


@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ("-n 5", [[0, 1], [2, 3], [4]]),
        ("-n 6 --strides 32,16 --anchors yolov3", [[3, 4, 5], [0, 1, 2]]),
    ],
)
def test_count_is_distributed_over_levels(run_cli, options, masks):
    assert run_cli(f"fit harbor.json --json {options}").json["anchors"]["masks"] == masks


@pytest.mark.parametrize("convention", ["mmdet", "detectron2"])
def test_fitted_pyramid_reproduces_fit_result(run_cli, convention):
    detector = f"harbor.json --anchors retinanet --convention {convention} --size 320 --json"
    fitted = run_cli(f"fit {detector}").json
    values, before, after = fitted["anchors"], fitted["before"], fitted["after"]
    assert after["missed"] + after["rescued"] < before["missed"] + before["rescued"]
    checked = run_cli(
        f"check {detector}", "--scales", values["scales"], "--ratios", values["ratios"]
    )
    assert checked.json["by_level"] == after["by_level"]
    if convention == "detectron2":
        pasted = yaml.safe_load(fitted["paste"])["MODEL"]["ANCHOR_GENERATOR"]
        assert pasted == {"SIZES": values["sizes"], "ASPECT_RATIOS": [values["ratios"]]}
    else:
        exec(fitted["paste"], names := {})
        pasted = names["model"]["bbox_head"]["anchor_generator"]
        assert all(pasted[key] == values[key] for key in ("strides", "scales", "ratios"))


@pytest.mark.parametrize("anchors", ["yolov5", "retinanet"])
@pytest.mark.slow
def test_fit_reduces_missed_faces(run_cli, data, anchors):
    gt = dict(np.load(data / "gt" / "widerface_val.npz"))
    lines = [f"{i}.jpg" for i in range(len(gt["image_wh"]))]
    for image, box in zip(gt["image_index"], gt["boxes"], strict=True):
        lines[image] += f" {','.join(map(str, box))},0"
    Path("faces.txt").write_text("\n".join(lines))
    sizes = enumerate(gt["image_wh"].tolist())
    images = [{"id": i, "file_name": f"{i}.jpg", "width": w, "height": h} for i, (w, h) in sizes]
    Path("sizes.json").write_text(json.dumps({"images": images, "annotations": []}))
    fitted = run_cli(
        "fit faces.txt --image-sizes sizes.json --size 640 --json --anchors", anchors
    ).json
    assert fitted["before"]["missed"] > 1500
    assert fitted["after"]["missed"] < fitted["before"]["missed"] / 5


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["retinanet", "faster-rcnn"])
def test_torchvision_snippet_builds_model_with_fitted_anchors(run_cli, preset):
    torch = pytest.importorskip("torch")
    pytest.importorskip("torchvision")
    result = run_cli("fit harbor.json --positive 0.6 --json --anchors", preset).json
    with torch.device("meta"):
        exec(result["paste"], names := {})
    model = names["model"]
    head = getattr(model, "rpn", model)
    assert list(map(list, head.anchor_generator.sizes)) == result["anchors"]["sizes"]
    assert list(head.anchor_generator.aspect_ratios[0]) == result["anchors"]["ratios"]
    assert head.proposal_matcher.high_threshold == 0.6
    assert (model.transform.min_size, model.transform.max_size) == ((800,), 1333)


def test_torchvision_snippet_takes_backbone_for_custom_strides(run_cli):
    pytest.importorskip("torchvision")
    result = run_cli("fit harbor.json --anchors retinanet --size 320 --strides 4,8 --json").json
    exec(result["paste"], names := {})
    model = names["create_model"](SimpleNamespace(out_channels=8))
    assert list(map(list, model.anchor_generator.sizes)) == result["anchors"]["sizes"]
    assert model.transform.max_size == 320


def test_fit_keeps_better_current_anchors(run_cli, monkeypatch):
    monkeypatch.setattr(anchor_fitting, "fit_anchors", lambda wh, count, **_: np.ones((count, 2)))
    result = run_cli("fit harbor.json --json -o out.txt").json
    assert result["unchanged"]
    assert result["after"] == result["before"]
    assert Path("out.txt").read_text().startswith("10,13, 16,30")
    assert "10,13, 16,30" in result["paste"]
    assert "kept unchanged" in run_cli("fit harbor.json").out
    assert "better than these with -n 3" in run_cli("fit harbor.json -n 3").out


def test_fit_names_splits_and_compatible_detectors(run_cli):
    for split in ("train", "valid"):
        Path("set", split).mkdir(parents=True)
        write_sample(Path("set", split, "_annotations.coco.json"))
    output = " ".join(run_cli("fit set").out.split())
    assert "Splits: train, valid (--split selects one)" in output
    assert "YOLOv8 and later) are anchor-free" in output
    assert run_cli("fit set --split train --json").json["dataset"]["splits"] == ["train"]


@pytest.mark.parametrize(("gain", "expected"), [(1, False), (2, True)])
def test_fitness_decides_if_no_object_is_missed(run_cli, monkeypatch, gain, expected):
    monkeypatch.setattr(
        anchor_fitting, "fit_anchors", lambda wh, count, **_: np.tile(wh * gain, (count, 1))
    )
    Path("a.txt").write_text("a.jpg 100,100,132,160,0")
    assert run_cli("fit a.txt --image-sizes 640 --json").json["unchanged"] is expected
