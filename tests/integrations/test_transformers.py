"""Patched models of transformers, against the same models without the patch."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import anchorcore as ac  # noqa: E402
from anchorcore.integrations.transformers import patch_model, restore_model  # noqa: E402
from tests.backends import KERNEL_BACKENDS  # noqa: E402
from tests.integrations.detr_models import (  # noqa: E402
    MODEL_NAMES,
    QUERY_COUNT,
    assert_steps_close,
    create_batch,
    create_model,
    run_step,
)

ROOT = Path(__file__).parents[2]


def assert_patch_preserves_step(model, batch):
    expected = run_step(restore_model(model), batch)
    assert_steps_close(run_step(patch_model(model), batch), expected)


@pytest.mark.parametrize("name", MODEL_NAMES)
@pytest.mark.slow
def test_patch_preserves_terms_and_gradients(name):
    model = create_model(name)
    for counts in ([3, 0, 1], [0, 0], [QUERY_COUNT + 4, 2]):
        assert_patch_preserves_step(model, create_batch(counts))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Detr", {"auxiliary_loss": False, "eos_coefficient": 0.3, "giou_loss_coefficient": 3}),
        ("Detr", {"class_cost": 4, "bbox_cost": 1, "giou_cost": 1}),
        ("DeformableDetr", {"two_stage": True, "with_box_refine": True, "focal_alpha": 0.6}),
        ("ConditionalDetr", {"auxiliary_loss": False, "focal_alpha": -1.0}),
        ("RTDetr", {"auxiliary_loss": False, "weight_loss_vfl": 3.0}),
        ("RTDetr", {"num_denoising": 0, "use_focal_loss": False, "decoder_layers": 1}),
        ("RTDetrV2", {"matcher_alpha": 0.6, "matcher_gamma": 1.0, "focal_loss_gamma": 1.5}),
    ],
    ids=str,
)
def test_patch_follows_configuration(name, options):
    if options.get("two_stage"):
        options = options | {"two_stage_num_proposals": QUERY_COUNT}
    assert_patch_preserves_step(create_model(name, **options), create_batch([3, 2]))


@pytest.mark.parametrize("name", ["Detr", "RTDetr"])
def test_patch_preserves_validation_loss_with_zero_width_object(name):
    batch = create_batch([3, 2])
    batch["labels"][0]["boxes"][1, 2] = 0
    assert_patch_preserves_step(create_model(name).eval(), batch)


@pytest.mark.parametrize("name", ["Detr", "RTDetr"])
def test_patch_preserves_step_on_triton(name):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batch = create_batch([2, 0])
    labels = [{key: x.to(device) for key, x in image.items()} for image in batch["labels"]]
    batch = {"pixel_values": batch["pixel_values"].to(device), "labels": labels}
    with ac.engine("triton"), torch.backends.cudnn.flags(enabled=False):
        assert_patch_preserves_step(create_model(name, decoder_layers=2).to(device), batch)


def test_patched_model_trains_under_autocast():
    model, batch = create_model("RTDetr"), create_batch([3, 2])
    with torch.autocast("cpu", torch.bfloat16):
        expected, _ = run_step(model, batch)
        outputs, gradients = run_step(patch_model(model), batch)
    torch.testing.assert_close(outputs.loss, expected.loss, rtol=0.02, atol=0)
    assert all(x.isfinite().all() for x in gradients.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Detr", "DeformableDetr", "RTDetr"])
def test_patch_preserves_training_curve(name):
    def train_model(model):
        optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), []
        for step in range(10):
            losses.append(run_step(model, batches[step % 2])[0].loss.item())
            optimizer.step()
        return losses

    batches = [create_batch([3, 1], seed) for seed in range(2)]
    model = create_model(name)
    actual, expected = train_model(patch_model(copy.deepcopy(model))), train_model(model)
    assert actual == pytest.approx(expected, rel=1e-3)
    assert sum(actual[-2:]) < 0.95 * sum(actual[:2])


@pytest.mark.slow
def test_patch_preserves_pretrained_detr_step():
    from PIL import Image

    try:
        model = transformers.DetrForObjectDetection.from_pretrained(
            "facebook/detr-resnet-50", auxiliary_loss=True
        )
    except (OSError, ImportError) as error:
        pytest.skip(f"facebook/detr-resnet-50 is not available: {error}")
    images = [Image.open(path) for path in sorted((ROOT / "examples/photos").glob("*.jpg"))]
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 320, "longest_edge": 480})
    batch = dict(processor(images, return_tensors="pt"))
    model.model.backbone.requires_grad_(False)
    with torch.no_grad():
        outputs = model(**batch)
    scores, classes = outputs.logits.softmax(-1)[..., :-1].max(-1)
    batch["labels"] = [
        {"class_labels": labels[is_confident], "boxes": boxes[is_confident] * 0.97}
        for labels, boxes, is_confident in zip(
            classes, outputs.pred_boxes, scores > 0.3, strict=True
        )
    ]
    assert [len(x["boxes"]) for x in batch["labels"]] == [1, 3]  # a cat; a cup, spoon and table
    assert_patch_preserves_step(model, batch)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="uses fork")
def test_two_processes_with_empty_rank_and_mean_count(tmp_path):
    pytest.importorskip("accelerate")
    command = [sys.executable, "-m", "tests.integrations.detr_distributed", tmp_path]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT / "backends")}
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=300)


def test_patch_changes_one_instance_and_not_its_state():
    model, other = create_model("Detr"), create_model("Detr")
    attributes, keys = set(vars(model)), list(model.state_dict())
    assert patch_model(patch_model(model)) is model
    assert list(model.state_dict()) == keys
    assert model.loss_function is not other.loss_function
    assert pickle.loads(pickle.dumps(model.loss_function)) == model.loss_function
    assert restore_model(model).loss_function is other.loss_function
    assert set(vars(model)) == attributes


def test_patch_rejects_unsupported_model():
    with pytest.raises(TypeError, match=r"one of DetrForObjectDetection, .* got DetrModel"):
        patch_model(create_model("Detr").model)


def test_patch_rejects_custom_loss_and_leaves_it():
    model = create_model("RTDetr")
    model.loss_function = print
    with pytest.raises(ValueError, match="transformers' own loss for RTDetrForObjectDetection"):
        patch_model(model)
    assert model.loss_function is print


def test_patch_rejects_unsupported_version(monkeypatch):
    model = create_model("Detr")
    monkeypatch.setattr("anchorcore.integrations.transformers.transformers.__version__", "4.57.0")
    with pytest.raises(RuntimeError, match=r"supports transformers>=5\.17,<6\.0, got .* 4\.57"):
        patch_model(model)


def test_rt_detr_loss_launch_count():
    from benchmarks.detr_inputs import create_rt_detr_arguments, run_loss
    from tests.engines.launches import count_launches

    arguments = create_rt_detr_arguments(KERNEL_BACKENDS[0]([0.0]).device, 16, 20)
    loss_function = patch_model(create_model("RTDetr")).loss_function
    with ac.engine("triton"):
        count = count_launches(lambda: run_loss(loss_function, arguments), stub=True)
    assert count.total <= 60, count
    assert count.synchronizations == 0
