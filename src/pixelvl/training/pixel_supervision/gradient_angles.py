"""UVU's diagnostic: the angle between the gradients of the text loss and of the image loss, at three layers."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from accelerate import Accelerator
from torch import Tensor

from pixelvl.models.batches import Batch
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl_core.loss.joint_loss import compute_joint_loss

_PAPER_BLOCK_INDEX = 15


def compute_gradient_angles(
    vlm: VisionLanguageModel, batches: Iterable[Batch], accelerator: Accelerator
) -> dict[str, float]:
    """Compute the angles over one step's batches on all ranks, without changing gradients or the RNG state.

    The layers are the two heads, the language model's block 15 (the middle block of a smaller model) and its
    embeddings, whether or not they are trainable. Tied embeddings count as two layers.

    Args:
        vlm: A model with a pixel head.
        batches: This rank's batches, with `pixel_labels`.
        accelerator: The trainer's accelerator.

    Returns:
        `angle_output`, `angle_middle` and `angle_embeddings` in degrees. A layer with a zero gradient is omitted.
    """
    model, pixel_state = vlm.transformers_model, vlm.pixel_state
    blocks = vlm.family.get_language_model(model).layers
    middle_block = blocks[_PAPER_BLOCK_INDEX if len(blocks) > _PAPER_BLOCK_INDEX else len(blocks) // 2]
    text_head = SimpleNamespace(weight=pixel_state.lm_head.weight.detach(), bias=None)
    pixel_head = pixel_state.require_pixel_head()
    layers = {
        "output": [text_head.weight, pixel_head.weight],
        "middle": [weight for weight in middle_block.parameters() if weight.is_floating_point()],
        "embeddings": [model.get_input_embeddings().weight],
    }
    weights = [weight for layer in layers.values() for weight in layer]
    text_sums = {weight: torch.zeros_like(weight, dtype=torch.float32) for weight in weights}
    image_sums = {weight: torch.zeros_like(weight, dtype=torch.float32) for weight in weights}
    devices = [accelerator.device] if accelerator.device.type == "cuda" else []
    with torch.random.fork_rng(devices), _enable_gradients(weights):
        for batch in batches:
            with accelerator.autocast():
                hidden_states, labels = vlm.compute_hidden_states(batch), batch.require_labels()
                losses = compute_joint_loss(
                    hidden_states, labels, text_head, batch.pixel_labels, pixel_head, 1, 1, pixel_state.logit_softcap
                )
            for sums, loss in ((text_sums, losses.text), (image_sums, losses.image)):
                gradients = torch.autograd.grad(loss, weights, retain_graph=sums is text_sums, materialize_grads=True)
                for weight, gradient in zip(weights, gradients, strict=True):
                    sums[weight] += gradient
    angles = {}
    for name, layer in layers.items():
        text_gradient, image_gradient = (
            accelerator.reduce(torch.cat([sums[weight].flatten() for weight in layer]), "sum")
            for sums in (text_sums, image_sums)
        )
        if norm_product := math.sqrt(float(text_gradient.square().sum()) * float(image_gradient.square().sum())):
            cosine = float((text_gradient * image_gradient).sum()) / norm_product
            angles[f"angle_{name}"] = math.degrees(math.acos(max(-1, min(1, cosine))))
    return angles


@contextmanager
def _enable_gradients(weights: list[Tensor]) -> Iterator[None]:
    frozen_weights = [weight.requires_grad_() for weight in weights if not weight.requires_grad]
    try:
        yield
    finally:
        for weight in frozen_weights:
            weight.requires_grad_(False)
