"""Inputs of the size of RT-DETR's on COCO, for the CPU and GPU suites."""

import copy
from functools import partial

import torch
import transformers
from transformers.loss.loss_rt_detr import RTDetrHungarianMatcher

import anchorcore as ac
from anchorcore.integrations.transformers import patch_model

CLASS_COUNT, QUERY_COUNT, LAYER_COUNT = 80, 300, 6

match_like_rt_detr = partial(
    ac.assign.hungarian, image_size=1, class_cost="focal", class_weight=2, box_format="cxcywh"
)


def create_boxes(generator, *shape):
    """Return normalized ``(cx, cy, w, h)`` boxes."""
    scale, offset = torch.tensor([0.6, 0.6, 0.35, 0.35]), torch.tensor([0.2, 0.2, 0.03, 0.03])
    return torch.rand(*shape, 4, generator=generator) * scale + offset


def create_predictions(device, *shape):
    generator = torch.Generator().manual_seed(sum(shape))
    logits = torch.randn(*shape, CLASS_COUNT, generator=generator) - 3
    return create_boxes(generator, *shape).to(device), logits.to(device)


def create_objects(device, image_count, object_count):
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(CLASS_COUNT, (image_count, object_count), generator=generator)
    return create_boxes(generator, image_count, object_count).to(device), labels.to(device)


def list_labels(boxes, labels):
    return [{"boxes": x, "class_labels": y} for x, y in zip(boxes, labels, strict=True)]


def create_config(**options):
    return transformers.RTDetrConfig(num_labels=CLASS_COUNT, **options)


def create_matcher_call(boxes, labels, pred_boxes, pred_logits):
    """Return a call of transformers' matcher on each layer, which gives a list of pair lists."""
    matcher, targets = RTDetrHungarianMatcher(create_config()), list_labels(boxes, labels)
    layers = [{"pred_boxes": x, "logits": y} for x, y in zip(pred_boxes, pred_logits, strict=True)]
    return lambda: [matcher(layer, targets) for layer in layers]


def have_same_pairs(match, layers):
    index = torch.as_tensor(match.index).cpu()
    expected = torch.full_like(index, -1)
    for layer, images in zip(expected, layers, strict=True):
        for image, (queries, objects) in zip(layer, images, strict=True):
            image[queries] = objects
    return torch.equal(index, expected)


def create_rt_detr_arguments(device, image_count, object_count):
    """Return what RT-DETR passes to its loss function in training, less the last layer's views."""
    group_count = max(100 // object_count, 1)
    noised_count = 2 * object_count * group_count
    shape = image_count, LAYER_COUNT, noised_count + QUERY_COUNT
    predictions = *create_predictions(device, *shape), *create_predictions(device, shape[0], 300)
    names = "outputs_coord", "outputs_class", "enc_topk_bboxes", "enc_topk_logits"
    positives = torch.arange(noised_count, device=device).view(-1, 2, object_count)[:, 0].flatten()
    return {
        "labels": list_labels(*create_objects(device, image_count, object_count)),
        "config": create_config(),
        "denoising_meta_values": {
            "dn_positive_idx": [positives] * image_count,
            "dn_num_group": group_count,
            "dn_num_split": [noised_count, QUERY_COUNT],
        },
        **{name: x.requires_grad_() for name, x in zip(names, predictions, strict=True)},
    }


def run_loss(loss_function, arguments):
    """Return the loss, then its gradients."""
    options = dict(arguments)
    logits, boxes = options["outputs_class"][:, -1], options["outputs_coord"][:, -1]
    loss = loss_function(logits, options.pop("labels"), logits.device, boxes, **options)[0]
    predictions = [x for x in arguments.values() if torch.is_tensor(x)]
    return loss.detach(), *torch.autograd.grad(loss, predictions)


def are_close(actual, expected):
    pairs = zip(actual, expected, strict=True)
    return all((x - y).abs().max() <= 1e-4 * y.abs().max() for x, y in pairs)


def create_model_pair(device):
    """Return RT-DETR R50 with random weights, patched and unpatched."""
    torch.manual_seed(0)
    model = transformers.RTDetrForObjectDetection(create_config()).to(device).train()
    return patch_model(copy.deepcopy(model)), model


def create_training_step(model, image_count, image_size, object_count):
    """Return a call of the forward pass, the backward pass and AdamW, which gives the loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(image_count, 3, image_size, image_size, generator=generator)
    images = images.to(model.device)
    labels = list_labels(*create_objects(model.device, image_count, object_count))

    def run_step():
        torch.manual_seed(0)  # the same denoising queries for both models
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=images.is_cuda):
            loss = model(pixel_values=images, labels=labels).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    return run_step
