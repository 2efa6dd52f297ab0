"""The summary of a run with pixel supervision: the image loss against its baseline, and the drift."""

from pixelvl.models.vision_language_model import VisionLanguageModel

_MIN_IMPROVEMENT_NATS = 0.1
_MAX_DRIFT_NATS = 0.15


def summarize_pixel_supervision(
    final_metrics: dict[str, float], last_log_entry: dict[str, float], vlm: VisionLanguageModel
) -> list[str]:
    """Describe the result of a run.

    Args:
        final_metrics: The result of `train_and_evaluate`.
        last_log_entry: The last logged training metrics, which are used if there are no held-out images.
        vlm: The trained model.

    Returns:
        The lines to print.
    """
    is_held_out = "eval_image_loss" in final_metrics
    metrics, prefix = (final_metrics, "eval_") if is_held_out else (last_log_entry, "")
    if f"{prefix}image_loss" not in metrics:
        return []
    image_loss, baseline = metrics[f"{prefix}image_loss"], metrics[f"{prefix}frequency_loss"]
    improvement = baseline - image_loss
    lines = [
        f"The {'held-out' if is_held_out else 'training'} image loss is {image_loss:.2f}, {abs(improvement):.2f} nats "
        f"{'below' if improvement > 0 else 'above'} the code frequency baseline of {baseline:.2f}."
    ]
    if not is_held_out:
        lines.append("Add --eval_data to measure it on held-out images.")
    if improvement < _MIN_IMPROVEMENT_NATS:
        lines.append(f"The model has not learned to predict patches. {_suggest_improvement(vlm)}")
    if (drift := final_metrics.get("eval_drift")) is not None:
        lines.append(f"The KL divergence from the source model's answers is {drift:.3f} nats per token.")
        if drift > _MAX_DRIFT_NATS:
            lines.append("To reduce it, raise --anchor_weight or lower --learning_rate.")
    return lines


def _suggest_improvement(vlm: VisionLanguageModel) -> str:
    advice = "Train on more images, or for more epochs"
    if vlm.pixel_state.pixel_config.pixel_head_type == "free":
        return f"{advice}. A free head needs far more images than --pixel_head_type structured --new_head."
    if (pixel_skip := getattr(vlm.transformers_model.base_model, "pixel_skip", None)) is None:
        return f"{advice}: a tower needs hundreds of images to learn to preserve pixel detail."
    if not any(parameter.requires_grad for parameter in pixel_skip.parameters()):
        return f"{advice}: a tower needs hundreds of steps to preserve pixel detail. --pixel_skip true learns faster."
    return f"{advice}, so that the run has at least 100 steps."
