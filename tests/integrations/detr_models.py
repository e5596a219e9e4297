"""Tiny models of the DETR family with random weights, and batches for them."""

import torch
import transformers

CLASS_COUNT, QUERY_COUNT, IMAGE_SIZE = 5, 8, (64, 96)
MODEL_NAMES = ["Detr", "DeformableDetr", "ConditionalDetr", "RTDetr", "RTDetrV2"]


def create_model(name, **overrides):
    """Return the model whose class is ``name + "ForObjectDetection"``, in training mode."""
    backbone = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
    stages = ["stage2", "stage3", "stage4"]
    options = {
        "num_labels": CLASS_COUNT,
        "num_queries": QUERY_COUNT,
        "d_model": 32,
        "decoder_layers": 3,
        "encoder_layers": 1,
        "auxiliary_loss": True,
        "dropout": 0.0,
        **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
        **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 32),
    }
    if name.startswith("RTDetr"):
        options |= {
            "backbone_config": transformers.RTDetrResNetConfig(**backbone, out_features=stages),
            "encoder_in_channels": backbone["hidden_sizes"][1:],
            "encoder_hidden_dim": 32,
            "decoder_in_channels": [32] * 3,
            "num_denoising": 10,
        }
    else:
        options["backbone_config"] = transformers.ResNetConfig(**backbone, out_features=stages)
        options["d_model"] = 128  # group normalization of fewer channels is ill-conditioned
        options["init_std"] = 0.1  # distinct queries, so that the optimal matching is unique
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**options | overrides)
    return getattr(transformers, f"{name}ForObjectDetection")(config).train()


def create_batch(counts, seed=0):
    """Return a model's keyword arguments, for images with these numbers of objects."""
    generator = torch.Generator().manual_seed(seed)
    labels = [
        {
            "class_labels": torch.randint(CLASS_COUNT, (count,), generator=generator),
            "boxes": torch.rand(count, 4, generator=generator) * 0.4
            + torch.tensor([0.3, 0.3, 0.05, 0.05]),
        }
        for count in counts
    ]
    images = torch.randn(len(counts), 3, *IMAGE_SIZE, generator=generator)
    return {"pixel_values": images, "labels": labels}


def run_step(model, batch):
    """Return the outputs and the gradients by parameter name, with the same noise in each call."""
    torch.manual_seed(1)
    model.zero_grad()
    outputs = model(**batch)
    outputs.loss.backward()
    return outputs, {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_steps_close(actual, expected):
    """Require the same terms, and gradients within 1e-4 of each tensor's largest entry."""
    (outputs, gradients), (expected_outputs, expected_gradients) = actual, expected
    assert list(outputs.loss_dict) == list(expected_outputs.loss_dict)
    for name in ("loss", "loss_dict", "auxiliary_outputs"):
        values = getattr(outputs, name), getattr(expected_outputs, name)
        torch.testing.assert_close(*values, rtol=1e-4, atol=1e-7)
    assert gradients.keys() == expected_gradients.keys()
    # Some gradients, such as those of attention's key biases, are 0 apart from rounding.
    rounding = 1e-7 * max(float(x.abs().max()) for x in expected_gradients.values())
    for name, gradient in expected_gradients.items():
        tolerance = 1e-4 * float(gradient.abs().max()) + rounding
        torch.testing.assert_close(gradients[name], gradient, rtol=0, atol=tolerance, msg=name)
