"""Hungarian matching, and RT-DETR's loss and training step."""

from functools import partial

from benchmarks import detr_inputs
from benchmarks.gpu_harness import Case


def cases(device):
    predictions = detr_inputs.create_predictions(device, 7, 16, 300)
    for object_count, floor in (20, 10), (100, None):
        tensors = *detr_inputs.create_objects(device, 16, object_count), *predictions
        yield Case(
            f"`hungarian`, 7 layers x 16 images x 300 queries, {object_count} objects",
            partial(detr_inputs.match_like_rt_detr, *tensors),
            "transformers",
            detr_inputs.create_matcher_call(*tensors),
            detr_inputs.have_same_pairs,
            floor,
        )
    models = detr_inputs.create_model_pair(device)
    arguments = detr_inputs.create_rt_detr_arguments(device, 16, 20)
    ours, theirs = (partial(detr_inputs.run_loss, x.loss_function, arguments) for x in models)
    name = "RT-DETR loss and gradient, 16 x 20 objects"
    yield Case(name, ours, "transformers", theirs, detr_inputs.are_close, 5)
    ours, theirs = (detr_inputs.create_training_step(x, 16, 640, 20) for x in models)
    name = "RT-DETR R50 training step in bfloat16, 16 images of 640 x 640"
    yield Case(name, ours, "transformers", theirs, lambda a, b: bool(abs(a - b) < 0.02 * b))
