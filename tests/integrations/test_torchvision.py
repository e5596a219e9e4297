import copy
import pickle

import pytest

from tests.backends import KERNEL_BACKENDS
from tests.integrations.torchvision_models import (
    NAMES,
    create_batch,
    create_model,
    create_ssd,
    detection,
    torchvision,
)
from tests.losses.inputs import with_gradients

torch = pytest.importorskip("torch")
integration = pytest.importorskip("anchorcore.integrations.torchvision")

with_models = pytest.mark.parametrize("name", NAMES)


def create_pair(name, device="cpu"):
    """Return a patched model and an unpatched one with the same weights."""
    return integration.patch_model(create_model(name).to(device)), create_model(name).to(device)


def compute_gradients(model, batch):
    torch.manual_seed(3)  # for Faster R-CNN's samplers
    losses = model.train()(*batch)
    return losses, torch.autograd.grad(sum(losses.values()), list(model.parameters()))


def assert_equal_training(models, batch):
    (losses, gradients), (expected_losses, expected_gradients) = (
        compute_gradients(model, batch) for model in models
    )
    assert list(losses) == list(expected_losses)
    torch.testing.assert_close(losses, expected_losses, rtol=1e-4, atol=0)
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        tolerance = 1e-4 * expected.abs().max().item() + 1e-7
        torch.testing.assert_close(gradient, expected, rtol=0, atol=tolerance)


def assert_equal_detections(models, images):
    with torch.no_grad():
        detections, expected = (model.eval()(images) for model in models)
    torch.testing.assert_close(detections, expected, rtol=1e-4, atol=1e-3)
    return [len(image["boxes"]) for image in expected]


def get_attribute_names(model):
    return [set(vars(module)) for module in model.modules()]


@with_models
@pytest.mark.parametrize("object_counts", [(3, 0, 40), (0, 0)], ids=["crowded", "empty"])
def test_terms_and_gradients_equal_those_of_torchvision(name, object_counts):
    assert_equal_training(create_pair(name), create_batch(object_counts))


@with_models
def test_detections_equal_those_of_torchvision(name):
    assert min(assert_equal_detections(create_pair(name), create_batch((0, 0))[0])) > 10


@pytest.mark.parametrize("name", ["retinanet", "fcos", "ssd", "faster_rcnn"])
def test_threshold_set_after_the_patch_applies(name):
    models = create_pair(name)
    for model in models:
        getattr(model, "roi_heads", model).score_thresh = 1.0
    assert assert_equal_detections(models, create_batch((0,))[0]) == [0]


@with_gradients
@pytest.mark.parametrize("name", ["retinanet_v2", "fcos", "ssd", "faster_rcnn"])
def test_every_engine_equals_torchvision(backend, name):
    device = backend(0.0).device
    models, batch = create_pair(name, device), create_batch((3, 0, 8), device)
    with torch.backends.cudnn.flags(enabled=False):  # its TF32 would amplify rounding differences
        assert_equal_training(models, batch)
        assert_equal_detections(models, batch[0])


@with_models
def test_training_gives_the_loss_curve_of_torchvision(name):
    def train_model(model):
        optimizer, curve = torch.optim.SGD(model.parameters(), 2e-4), []
        for _ in range(6):
            losses, gradients = compute_gradients(model, batch)
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
            curve.append(sum(losses.values()).item())
        return curve

    batch = create_batch((4, 0))
    curve, expected = map(train_model, create_pair(name))
    assert expected[-1] < expected[0]
    torch.testing.assert_close(curve, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("name", ["retinanet", "fcos", "ssd", "faster_rcnn"])
def test_autocast_gives_float32_losses_and_detections(name):
    (model, original), batch = create_pair(name), create_batch((3, 5))
    with torch.autocast("cpu", torch.bfloat16):
        losses, gradients = compute_gradients(model, batch)
        assert len(model.eval()(batch[0])[0]["boxes"])
    total, expected = sum(losses.values()), sum(compute_gradients(original, batch)[0].values())
    torch.testing.assert_close(total, expected, rtol=0.2, atol=0)
    assert all(gradient.isfinite().all() for gradient in gradients)


@with_models
def test_restore_undoes_repeated_patches(name):
    model, original = create_pair(name)
    assert get_attribute_names(model) != get_attribute_names(original)
    assert list(model.state_dict()) == list(original.state_dict())
    integration.restore_model(integration.patch_model(model))
    assert get_attribute_names(model) == get_attribute_names(original)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copy_of_a_patched_model_uses_the_settings_of_the_copy(clone):
    model = clone(source := integration.patch_model(create_model("retinanet")))
    source.score_thresh = 1.0
    assert assert_equal_detections([model, create_model("retinanet")], create_batch((0,))[0]) != [0]


@pytest.mark.slow
@pytest.mark.parametrize("backend", KERNEL_BACKENDS[:1], ids=str, indirect=True)
@pytest.mark.parametrize("name", ["retinanet", "retinanet_v2"])
def test_gpu_operations_stay_within_budget(backend, name):
    from tests.engines.launches import count_launches

    device, model = backend(0.0).device, integration.patch_model(create_model(name))
    _, targets = create_batch((3, 0, 20, 5), device)
    anchors = [create_batch((50_000,), device)[1][0]["boxes"]] * 4
    keys = "cls_logits", "bbox_regression"
    outputs = {key: torch.zeros(4, 50_000, 4, device=device, requires_grad=True) for key in keys}

    def run_step():
        total = sum(model.compute_loss(targets, outputs, anchors).values())
        torch.autograd.grad(total, list(outputs.values()))

    count = count_launches(run_step, stub=True)
    assert count.total <= 30, count
    assert count.synchronizations == 0


def create_with_custom_matcher():
    class CustomMatcher(detection._utils.Matcher):
        def __call__(self, quality):
            return quality.argmax(0)

    model = create_model("faster_rcnn")
    model.roi_heads.proposal_matcher = CustomMatcher(0.5, 0.5)
    return model


def create_with_custom_loss():
    model = create_model("retinanet")
    model.head.classification_head.compute_loss = lambda *_: torch.zeros(())
    return model


def create_with_masks():
    model = create_model("faster_rcnn")
    heads = model.roi_heads
    heads.mask_roi_pool = heads.mask_head = heads.mask_predictor = torch.nn.Identity()
    return model


def create_with_irregular_levels():
    model = create_model("fcos")
    model.anchor_generator.sizes = (8,), (16,), (64,)
    return model


@pytest.mark.parametrize(
    ("create", "error", "message"),
    [
        (torch.nn.Identity, TypeError, "one of RetinaNet, FCOS, SSD, FasterRCNN, got Identity"),
        (create_with_custom_matcher, TypeError, r"roi_heads\.proposal_matcher.* CustomMatcher"),
        (create_with_custom_loss, TypeError, r"classification_head\.compute_loss must be"),
        (create_with_masks, TypeError, "without mask and keypoint heads"),
        (create_with_irregular_levels, ValueError, "size doubles at each level"),
        (lambda: create_ssd(False, positive_fraction=0.3), ValueError, "must be a whole number"),
    ],
)
def test_unsupported_model_is_rejected_and_unchanged(create, error, message):
    names = get_attribute_names(model := create())
    with pytest.raises(error, match=message):
        integration.patch_model(model)
    assert get_attribute_names(model) == names


def test_unsupported_version_is_rejected(monkeypatch):
    monkeypatch.setattr(torchvision, "__version__", "0.15.2")
    with pytest.raises(RuntimeError, match=r"supports torchvision>=0\.26"):
        integration.patch_model(create_model("retinanet"))


def test_ssd_rejects_an_empty_box():
    images, targets = create_batch((1, 2))
    targets[1]["boxes"][1] = 5
    with pytest.raises(ValueError, match=r"targets\[1\]\['boxes'\] must have positive height"):
        integration.patch_model(create_model("ssd"))(images, targets)
