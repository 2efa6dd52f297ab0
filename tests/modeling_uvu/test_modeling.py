import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText, pipeline

import tiny
from modeling_uvu import UVUConfig, UVUModel
from pixelvl.models.tower_cache import TowerCache
from pixelvl_core.errors import InputError
from pixelvl_core.media.patches import merge_patches

WIDE_IMAGE, TALL_IMAGE = tiny.create_image(96, 64, 1), tiny.create_image(64, 128, 2)
CHATS = [
    tiny.create_conversation(),
    tiny.create_conversation(images=[WIDE_IMAGE]),
    tiny.create_conversation("Which?", [TALL_IMAGE, WIDE_IMAGE]),
]
GREEDY = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}


def test_auto_classes_load_uvu(uvu_dir, model, processor):
    assert isinstance(AutoConfig.from_pretrained(uvu_dir), UVUConfig)
    base, inputs = AutoModel.from_pretrained(uvu_dir), tiny.encode_conversations(processor, CHATS[1])
    assert isinstance(base, UVUModel)
    assert torch.equal(model.lm_head(base(**inputs).last_hidden_state), model(**inputs).logits)
    assert model.lm_head.weight is model.get_input_embeddings().weight


def test_projector_merges_square_neighborhoods(model):
    projector, features = model.model.projector, torch.randn(4 * 6, 32)
    expected = projector.linear_2(torch.nn.functional.gelu(projector.linear_1(features[[14, 15, 20, 21]].flatten())))
    assert torch.allclose(projector(merge_patches(features.view(4, 6, 32), 2))[1, 1], expected, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}])
def test_batched_generation_matches_uncached_single_prompts(model, processor, options):
    batch = model.generate(**tiny.encode_conversations(processor, CHATS), **GREEDY, **options)[:, -6:]
    for row, chat in zip(batch, CHATS, strict=True):
        assert torch.equal(
            row, model.generate(**tiny.encode_conversations(processor, chat), **GREEDY, use_cache=False)[0, -6:]
        )


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"num_return_sequences": 2, "do_sample": True}])
def test_beam_search_and_sampling_expand_images_per_row(model, processor, options):
    def generate_one_token(**extra):
        inputs = tiny.encode_conversations(processor, CHATS)
        return model.generate(**inputs, max_new_tokens=1, output_logits=True, return_dict_in_generate=True, **extra)

    expected = generate_one_token().logits[0].repeat_interleave(2, 0)
    assert torch.allclose(generate_one_token(**options).logits[0], expected, atol=1e-5)


def test_generate_emits_only_text_tokens(model, processor):
    suppressed_ids = [model.config.image_token_id, *model.config.marker_token_ids]
    model.pixel_head.bias.data += 1000
    model.lm_head.register_forward_hook(
        lambda module, args, output: output.index_fill(-1, torch.tensor(suppressed_ids), 1000)
    )
    new_ids = model.generate(**tiny.encode_conversations(processor, CHATS[1]), **GREEDY, suppress_tokens=[5])[0, -6:]
    assert new_ids.max() < len(processor.tokenizer)
    assert not set(new_ids.tolist()) & set(suppressed_ids)


def test_loss_equals_text_plus_half_image_loss_under_joint_softmax(model, processor):
    torch.manual_seed(0)
    model.pixel_head.weight.data.normal_()
    inputs = tiny.encode_conversations(
        processor, tiny.create_conversation(images=[WIDE_IMAGE], answer="red"), prompt=False
    )
    ids = inputs.input_ids[0]
    first_patch_index, codes = int((ids == processor.image_token_id).nonzero()[0]), [3, 1, 0, 2, 2, 1]
    assert processor.decode(ids[first_patch_index - 1]) == "<image_start>"
    labels, pixel_labels = torch.full_like(ids, -100), torch.full_like(ids, -100)
    labels[-3:], pixel_labels[first_patch_index : first_patch_index + 6] = ids[-3:], torch.tensor(codes)

    output = model(**inputs, labels=labels[None], pixel_labels=pixel_labels[None])
    hidden = model.model(**inputs).last_hidden_state[0]
    log_p = torch.cat([model.lm_head(hidden), model.pixel_head(hidden)], 1).double().log_softmax(1)
    text = -sum(log_p[i - 1, ids[i]] for i in (-3, -2, -1)) / 3
    image = (
        -sum(log_p[first_patch_index - 1 + i, model.lm_head.out_features + code] for i, code in enumerate(codes)) / 6
    )
    assert output.loss.item() == pytest.approx((text + 0.5 * image).item(), rel=1e-5)
    assert output.logits is None
    assert torch.equal(
        model.predict_codes(**inputs), model.pixel_head(hidden[first_patch_index - 1 : first_patch_index + 5]).argmax(1)
    )


def test_image_token_mismatch_error_reports_both_counts(model, processor):
    inputs = tiny.encode_conversations(processor, CHATS[1])
    with pytest.raises(ValueError, match="has 0 image tokens and the images give 6"):
        model(inputs.input_ids[:, :3], inputs.pixel_values, inputs.image_grid_thw)


@pytest.mark.parametrize(("max_bytes", "expected_call_count"), [(1 << 20, 3), (0, 6)])
def test_tower_cache_reduces_calls_and_preserves_logits(model, processor, max_bytes, expected_call_count):
    inputs, calls = tiny.encode_conversations(processor, CHATS), []
    expected = model(**inputs).logits
    model.model.vision_tower.register_forward_hook(lambda *_: calls.append(1))
    with model.model.reuse_tower_features(TowerCache(max_bytes)):
        for _ in range(2):  # a full cache still holds the last call's views
            assert all(torch.allclose(model(**inputs).logits, expected, atol=1e-5) for _ in range(2))
            model(**tiny.encode_conversations(processor, tiny.create_conversation(images=[tiny.create_image(seed=9)])))
    assert len(calls) == expected_call_count


def test_bfloat16_preserves_codewords_and_approximates_logits(uvu_dir, model, processor):
    bfloat16_model = AutoModelForImageTextToText.from_pretrained(
        uvu_dir, dtype=torch.bfloat16, attn_implementation="eager"
    )
    inputs = tiny.encode_conversations(processor, CHATS[1])
    assert torch.equal(bfloat16_model.codebook.codewords, model.codebook.codewords)
    assert torch.allclose(bfloat16_model(**inputs).logits.float(), model(**inputs).logits, atol=0.15)


def test_pipeline_matches_generate(uvu_dir, model, processor):
    expected = model.generate(**tiny.encode_conversations(processor, CHATS[1]), **GREEDY)[0, -6:]
    pipe = pipeline("image-text-to-text", str(uvu_dir), device="cpu")
    answer = pipe(text=CHATS[1], generate_kwargs=dict(GREEDY), return_full_text=False)[0]["generated_text"]
    assert answer == processor.decode(expected, skip_special_tokens=True)


def test_config_rejects_newer_format_version():
    with pytest.raises(InputError, match="format_version 3"):
        UVUConfig(format_version=3)
