"""The warm start: converts a trained SmolVLM or Idefics3 to an equivalent HaploVL."""

import torch

from modeling_haplovl.configuration_haplovl import HaploVLConfig
from modeling_haplovl.conversion.assembly import assemble_model, build_pre_decoder_config, build_processor
from modeling_haplovl.modeling_haplovl import HaploVLForConditionalGeneration
from modeling_haplovl.processing_haplovl import HaploVLProcessor
from pixelvl_core.pretrained.backbones import fork_seeded_rng
from pixelvl_core.pretrained.loading import Location
from pixelvl_core.pretrained.smolvlm import SMOLVLM_MARKERS, load_smolvlm


def haplovl_from_vlm(
    vlm: Location, *, dtype: torch.dtype = torch.float32, seed: int = 0
) -> tuple[HaploVLForConditionalGeneration, HaploVLProcessor]:
    """Build a HaploVL that has the source model's image settings, and its logits while the fusion weights are zero.

    Args:
        vlm: The directory or Hub repository of a SmolVLM, SmolVLM2 or Idefics3 model.
        dtype: The dtype of the weights.
        seed: The seed of the new weights.

    Returns:
        The model and its processor.
    """
    with fork_seeded_rng(seed):
        source = load_smolvlm(vlm, dtype, [HaploVLProcessor.video_token])
        base_model, settings = source.model.model, source.image_settings
        pre_config = build_pre_decoder_config(
            base_model.vision_model.config,
            base_model.text_model.config.max_position_embeddings,
            gated_fusion=True,
            image_newline=False,
            merge_size=settings["merge_size"],
        )
        # A frame is one view, so it is resized only once.
        video_settings = {key: value for key, value in settings.items() if key not in ("size", "do_image_splitting")}
        processor = build_processor(pre_config, source.tokenizer, settings, video_settings, **SMOLVLM_MARKERS)
        config = HaploVLConfig(
            **source.model_settings,
            pre_config=pre_config,
            causal_post_decoder=True,
            video_token_id=processor.video_token_id,
        )
        model = assemble_model(config, base_model.vision_model, base_model.text_model, source.model.lm_head)
    model.model.connector.proj = base_model.connector.modality_projection.proj
    torch.nn.init.zeros_(model.model.connector.get_parameter("text_proj.weight"))
    model.generation_config = source.model.generation_config
    return model, processor
