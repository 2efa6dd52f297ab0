import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM

import tiny
from modeling_haplovl import haplovl_from_backbones
from pixelvl_core.errors import InputError
from pixelvl_core.media.patches import from_patches


@pytest.mark.parametrize(("vit", "llm"), [("siglip", "llama"), ("clip", "qwen2"), ("siglip", "qwen3")])
def test_pre_decoder_without_rope_matches_source_vit(tmp_path, vit, llm):
    vit_dir, llm_dir = tiny.save_tower(tmp_path / "vit", vit), tiny.save_llm(tmp_path / "llm", llm)
    model, processor = haplovl_from_backbones(vit_dir, llm_dir)
    inputs = processor(tiny.create_image(), "<image>", return_tensors="pt")
    patches = model.model.pre_decoder.patch_embedding(inputs["pixel_values"], [[1, 4, 4]])[0][:16]
    embeds, media_indices = torch.zeros(1, 16, 32), torch.arange(16)
    full_mask = torch.ones(1, 1, 16, 16, dtype=torch.bool)
    actual = model.model.pre_decoder(embeds, patches, media_indices, torch.zeros(1, 16), full_mask, None)[0]

    source = AutoModel.from_pretrained(vit_dir).vision_model
    image = from_patches(inputs["pixel_values"].view(4, 4, 16, 16, 3))[None]
    if vit == "clip":  # without the class token
        expected = source.encoder(source.pre_layrnorm(source.embeddings(image)[:, 1:])).last_hidden_state
    else:
        expected = source(image).last_hidden_state
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)

    language_model = AutoModelForCausalLM.from_pretrained(llm_dir).model
    embeds = torch.randn(1, 5, 32)
    assert torch.equal(model.model.language_model(inputs_embeds=embeds)[0], language_model(inputs_embeds=embeds)[0])
    assert model.lm_head.weight is model.get_input_embeddings().weight
    reconstructed = model.model.connector.proj(model.model.pre_decoder.text_projector(embeds))
    torch.testing.assert_close(reconstructed, embeds, atol=1e-4, rtol=1e-4)


def test_from_backbones_rejects_unsupported_model_types(tower_dir, vit_dir, llm_dir):
    with pytest.raises(InputError, match="SigLIP of a fixed size"):
        haplovl_from_backbones(tower_dir, llm_dir)
    with pytest.raises(InputError, match="one of: llama, qwen2, qwen3"):
        haplovl_from_backbones(vit_dir, vit_dir)
