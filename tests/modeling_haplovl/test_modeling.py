import pytest
import torch
from transformers import AutoModel, AutoModelForImageTextToText, AutoProcessor, pipeline

import tiny
from modeling_haplovl import HaploVLConfig
from pixelvl.visualization.reconstruction import reconstruct
from pixelvl_core.errors import InputError
from tiny import generate_answer

CHATS = [
    tiny.create_conversation("Hi"),
    tiny.create_conversation(images=[tiny.create_image(130, 50)]),
    tiny.create_conversation(videos=[tiny.create_frames(3)]),
    tiny.create_conversation("And these?", images=[tiny.create_image(40, 90, 1), tiny.create_image(seed=2)]),
    tiny.create_conversation(
        images=[tiny.create_image(seed=3)], videos=[tiny.create_frames(1, 5), tiny.create_frames(2, 7)]
    ),
]
RETURN_LOGITS = {"output_logits": True, "return_dict_in_generate": True}


def compute_uncached_logits(model, inputs, new_tokens):
    ids = torch.cat([inputs["input_ids"], new_tokens[None, :-1]], 1)
    return model(**{**inputs, "input_ids": ids, "attention_mask": None}, use_cache=False).logits[0, -len(new_tokens) :]


@pytest.mark.parametrize("backend", ["eager", "sdpa"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_cached_batch_generation_matches_uncached_rows(model, processor, cache, backend):
    model.set_attn_implementation(backend)
    batch = tiny.encode_conversations(processor, CHATS)
    output = model.generate(**batch, cache_implementation=cache, min_new_tokens=4, max_new_tokens=4, **RETURN_LOGITS)
    for row, chat in enumerate(CHATS):
        expected = compute_uncached_logits(
            model, tiny.encode_conversations(processor, chat), output.sequences[row, -4:]
        )
        torch.testing.assert_close(torch.stack(output.logits, 1)[row], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"num_return_sequences": 2, "do_sample": True}])
def test_beam_search_and_sampling_expand_images_per_row(model, processor, options):
    batch = tiny.encode_conversations(processor, CHATS)
    greedy = model.generate(**batch, max_new_tokens=1, **RETURN_LOGITS).logits[0]
    output = model.generate(**batch, max_new_tokens=3, **options, **RETURN_LOGITS)
    torch.testing.assert_close(output.logits[0], greedy.repeat_interleave(2, 0), atol=1e-4, rtol=1e-4)


def test_beam_search_matches_with_and_without_cache(model, processor):
    batch, options = tiny.encode_conversations(processor, CHATS), {"num_beams": 3, "max_new_tokens": 4}
    assert torch.equal(model.generate(**batch, **options), model.generate(**batch, **options, use_cache=False))


@pytest.mark.slow
def test_decoding_step_compiles_as_one_graph(model, processor):
    inputs = tiny.encode_conversations(processor, CHATS[1])
    output = model.generate(
        **inputs, cache_implementation="static", max_new_tokens=2, max_cache_len=128, **RETURN_LOGITS
    )
    token = output.sequences[:, -1:]
    actual = torch.compile(model, backend="eager", fullgraph=True)(input_ids=token, cache=output.cache).logits[0]
    expected = compute_uncached_logits(model, inputs, torch.cat([output.sequences[0, -2:], token[0]]))[-1:]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_inputs_embeds_match_input_ids(model, processor):
    batch = tiny.encode_conversations(processor, CHATS)
    expected = model(**batch).logits
    embeds = model.get_input_embeddings()(batch.pop("input_ids"))
    assert torch.equal(model(**batch, inputs_embeds=embeds).logits, expected)


def test_generate_suppresses_placeholders(model, processor):
    sequence_bias = {(token_id,): 100.0 for token_id in (model.config.image_token_id, model.config.video_token_id)}
    output = model.generate(
        **tiny.encode_conversations(processor, CHATS[0]), sequence_bias=sequence_bias, max_new_tokens=3
    )
    assert not {(token_id,) for token_id in output[0].tolist()} & sequence_bias.keys()


def test_video_token_mismatch_error_reports_both_counts(model, processor):
    inputs = tiny.encode_conversations(processor, CHATS[2])
    count = int((inputs["input_ids"] == model.config.video_token_id).sum())
    inputs["input_ids"][0, 0] = model.config.video_token_id
    with pytest.raises((InputError, ValueError), match=f"{count + 1} video tokens and the videos give {count}"):
        model(**inputs)


def test_auto_classes_and_pipeline_load_haplovl(model_directory, processor):
    model, inputs = (
        AutoModelForImageTextToText.from_pretrained(model_directory),
        tiny.encode_conversations(processor, CHATS[1]),
    )
    assert torch.equal(AutoModel.from_pretrained(model_directory)(**inputs)[0], model.model(**inputs)[0])
    actual = pipeline("image-text-to-text", model_directory)(text=CHATS[1], max_new_tokens=4, return_full_text=False)
    assert actual[0]["generated_text"].strip() == generate_answer(
        model, processor, "What colour is it?", [tiny.create_image(130, 50)], 4
    )


def test_bfloat16_preserves_rope_frequencies_and_codewords(model_directory, model, processor):
    bfloat16_model = AutoModelForImageTextToText.from_pretrained(model_directory, dtype=torch.bfloat16)
    assert torch.equal(bfloat16_model.model.pre_decoder.rotary_emb.inv_freq, 10000.0 ** -(torch.arange(4) / 4))
    assert torch.equal(bfloat16_model.codebook.codewords, tiny.create_flat_patches(tiny.COLOURS.values()))
    assert bfloat16_model(**tiny.encode_conversations(processor, CHATS)).logits.isfinite().all()


def test_pixel_labels_target_next_patch_within_image_or_frame(haplo_dir):
    model, processor = (auto.from_pretrained(haplo_dir) for auto in (AutoModelForImageTextToText, AutoProcessor))
    codes = torch.tensor([[0, 1, 2, 3], [3, 2, 1, 0], [1, 1, 0, 0], [2, 3, 2, 3]])
    image, frame = model.codebook.decode(codes[:2]), model.codebook.decode(codes)
    options = {"return_pixel_patches": True, "return_tensors": "pt", "image_grid_pinpoints": [[64, 64]]}
    inputs = processor(image, "<image><video>", [frame, frame], **options)
    labels = model.pixel_labels(**inputs)
    # A label follows the position that predicts it. Newlines and last patches predict nothing.
    in_frame = [-100, *codes.flatten()[1:].tolist()]
    assert labels[0].tolist() == [-100, 1, 2, 3, 3, -100, 2, 1, 0, -100, *in_frame, *in_frame, -100]

    inputs = {key: value for key, value in inputs.items() if "pixel_patches" not in key}
    hidden = model.model(**inputs).last_hidden_state[0, :-1].double()
    logits = torch.cat([model.double().lm_head(hidden), model.pixel_head(hidden)], 1)
    targets = labels[0, 1:].where(labels[0, 1:] < 0, labels[0, 1:] + model.lm_head.out_features)
    expected = torch.nn.functional.cross_entropy(logits, targets).item()
    assert model.float()(**inputs, pixel_labels=labels).image_loss.item() == pytest.approx(expected, rel=1e-5)


def test_reconstruct_returns_one_code_per_token(model, processor):
    red = model.codebook.decode(torch.zeros(1, 3, dtype=torch.int64))
    model.pixel_head.log_weights[2] += 30
    processor.image_processor.do_image_splitting = False
    result, side = reconstruct(model, processor, red), int(model.config.pre_config.frame_tokens**0.5)
    assert result.codes.tolist() == [[0] * side] * side
    assert result.predicted_codes.flatten().tolist() == [0] + [2] * (side**2 - 1)


def test_config_rejects_unsupported_settings():
    with pytest.raises(InputError, match="format_version 3"):
        HaploVLConfig(format_version=3)
    with pytest.raises(InputError, match="sliding window"):
        HaploVLConfig(text_config={"model_type": "qwen2", "use_sliding_window": True})
    with pytest.raises(InputError, match="needs gated_fusion"):
        HaploVLConfig(pre_config={"merge_size": 2})


@pytest.mark.filterwarnings("ignore:.*past_key_values")
@pytest.mark.parametrize("model_directory", ["haplo_dir", "uvu_dir"], indirect=True)
def test_past_key_values_is_accepted_as_cache(model, processor):
    ids = tiny.encode_conversations(processor, CHATS[0])["input_ids"]
    actual = model(input_ids=ids[:, -1:], past_key_values=model(input_ids=ids[:, :-1]).cache).logits
    torch.testing.assert_close(actual, model(input_ids=ids).logits[:, -1:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("suppress", [True, False])
def test_prompt_lookup_matches_greedy_decoding(model, processor, suppress):
    model.config.suppress_placeholders = suppress
    inputs = tiny.encode_conversations(
        processor, tiny.create_conversation("", [tiny.create_image(), tiny.create_image()]) * 2, prompt=False
    )
    greedy = model.generate(**inputs, max_new_tokens=6)
    assert torch.equal(model.generate(**inputs, max_new_tokens=6, prompt_lookup_num_tokens=12), greedy)
