import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.backends import KERNEL_BACKENDS
from tests.integrations import yolo_models
from tests.integrations.yolo_models import create_batch, create_model, create_predictions
from tests.losses.inputs import with_gradients

torch = pytest.importorskip("torch")
integration = pytest.importorskip("anchorcore.integrations.ultralytics")

with_models = pytest.mark.parametrize("name", yolo_models.HEADS)


def run_criterion(criterion, outputs, leaves, batch):
    loss, items = criterion(outputs, batch)
    return loss, items, torch.autograd.grad(loss.sum(), leaves)


def assert_equal_to_original(model, batch, criterion=None, original=None):
    outputs, leaves = create_predictions(model, batch["img"])
    criteria = criterion or integration.create_criterion(model), original or model.init_criterion()
    (*ours, gradients), (*expected, expected_gradients) = (
        run_criterion(x, outputs, leaves, batch) for x in criteria
    )
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=0)
    assert list(ours[1]) == list(expected[1])
    for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
        tolerance = 1e-4 * expected_gradient.abs().max().item()
        torch.testing.assert_close(gradient, expected_gradient, rtol=0, atol=tolerance)


@pytest.mark.slow
@with_models
@pytest.mark.parametrize("object_counts", [(3, 0, 60), (0, 0, 0)], ids=["crowded", "empty"])
def test_terms_and_gradients_equal_those_of_ultralytics(name, object_counts):
    assert_equal_to_original(create_model(name), create_batch(name, object_counts))


@with_gradients
@pytest.mark.parametrize("name", ["yolo11", "yolo26-obb"])
def test_every_engine_equals_ultralytics(backend, name):
    device = backend(0.0).device
    batch = {key: x.to(device) for key, x in create_batch(name, (4, 0, 9)).items()}
    assert_equal_to_original(create_model(name).to(device), batch)


@with_gradients
def test_objects_may_stay_on_the_cpu(backend):
    device, batch = backend(0.0).device, create_batch("yolo26", (4, 0, 9))
    assert_equal_to_original(
        create_model("yolo26").to(device), batch | {"img": batch["img"].to(device)}
    )


def test_class_weights_set_after_the_criterion_apply():
    model = create_model("yolo26")
    criterion = integration.create_criterion(model)
    model.class_weights = torch.tensor([0.5, 1, 3])
    assert_equal_to_original(model, create_batch("yolo26", (4, 2)), criterion)


@pytest.mark.parametrize("epoch_count", [2, 7])
def test_update_shifts_weight_to_the_one_to_one_head(epoch_count):
    model = create_model("yolo26")
    model.args.epochs = 5
    criterion, original = integration.create_criterion(model), model.init_criterion()
    for _ in range(epoch_count):
        criterion.update()
        original.update()
    assert_equal_to_original(model, create_batch("yolo26", (4, 2)), criterion, original)


def test_training_works_after_validation_in_inference_mode():
    model, batch = create_model("yolo26"), create_batch("yolo26", (2,), (32, 64))
    model.criterion = integration.create_criterion(model)
    with torch.inference_mode():
        _, items = model.eval().loss(batch)
        torch.testing.assert_close(items, model.init_criterion()(model(batch["img"]), batch)[1])
    assert_equal_to_original(model, batch, model.criterion)


@pytest.mark.slow
@pytest.mark.parametrize("backend", KERNEL_BACKENDS[:1], ids=str, indirect=True)
@pytest.mark.parametrize(("name", "budget"), [("yolo11", 30), ("yolo26", 60)])
@pytest.mark.parametrize("is_counted", [False, True], ids=["criterion", "trainer"])
def test_gpu_operations_stay_within_budget(backend, name, budget, is_counted):
    from tests.engines.launches import count_launches

    device = backend(0.0).device
    model = create_model(name).to(device)
    batch = {key: x.to(device) for key, x in create_batch(name, (3, 0, 20)).items()}
    batch |= {integration.OBJECT_COUNT_KEY: 20} if is_counted else {}
    criterion, predictions = (
        integration.create_criterion(model),
        create_predictions(model, batch["img"]),
    )
    count = count_launches(lambda: run_criterion(criterion, *predictions, batch), stub=True)
    assert count.total <= budget, count
    assert count.synchronizations == (0 if is_counted else 1)


def test_unsupported_model_is_rejected():
    from ultralytics.nn.tasks import SegmentationModel

    config = yolo_models.create_config("yolo11")
    config["head"] = [[[2, 3, 4], 1, "Segment", ["nc", 8, 8]]]
    with pytest.raises(TypeError, match=r"DetectionModel or an OBBModel.* got SegmentationModel"):
        integration.create_criterion(SegmentationModel(config, verbose=False))


@pytest.mark.parametrize("version", ["8.3.200", "8.4.20", "9.0.0"])
def test_unsupported_version_is_rejected(monkeypatch, version):
    model = create_model("yolo26")
    monkeypatch.setattr(yolo_models.ultralytics, "__version__", version)
    with pytest.raises(RuntimeError, match=f"supports ultralytics>=.* got ultralytics {version}"):
        integration.create_criterion(model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch_idx": torch.tensor([1.0, 0])}, "must ascend from 0 to at most 1"),
        ({"bboxes": torch.ones(2, 5)}, "must have 4 columns"),
        ({"cls": torch.tensor([[0.0], [3]])}, "labels must"),
    ],
)
def test_invalid_batch_is_rejected(changes, message):
    model = create_model("yolo26")
    model.criterion = integration.create_criterion(model)
    with pytest.raises(ValueError, match=message):
        model.loss(create_batch("yolo26", (1, 1)) | changes)


def test_model_without_gains_is_rejected():
    model = create_model("yolo26")
    model.criterion, model.args = integration.create_criterion(model), {}
    with pytest.raises(ValueError, match=r"model\.args must have 'box'"):
        model.loss(create_batch("yolo26", (1,)))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Train in another process, since a trainer changes torch's global settings."""
    directory = tmp_path_factory.mktemp("runs")
    command = [sys.executable, "-m", "tests.integrations.train_yolo", directory]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], timeout=600)
    return json.loads((directory / "results.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("run", ["yolo26", "yolo26-resumed", "yolo11-obb"])
def test_trainer_gives_the_loss_curves_of_ultralytics(runs, run):
    ours, expected = runs[f"{run}-fused"], runs[f"{run}-original"]
    assert all(x.startswith("anchorcore") for x in ours["criterion_modules"])
    assert ours["losses"].keys() == expected["losses"].keys() >= {"train/box_loss", "val/box_loss"}
    for key, curve in expected["losses"].items():
        assert min(curve) > 0
        np.testing.assert_allclose(ours["losses"][key], curve, rtol=5e-3, err_msg=key)


@pytest.mark.slow
def test_checkpoints_do_not_name_anchorcore(runs):
    paths = [path for run in runs.values() for path in Path(run["weights"]).glob("*.pt")]
    assert {path.name for path in paths} >= {"last.pt", "best.pt", "epoch0.pt"}
    for path in paths:
        with zipfile.ZipFile(path) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("data.pkl"))
            pickled = archive.read(name)
        assert b"ultralytics.nn.tasks" in pickled
        assert b"anchorcore." not in pickled
