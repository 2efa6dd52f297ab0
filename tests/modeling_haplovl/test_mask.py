import pytest
import torch
from transformers import AutoModelForImageTextToText, DynamicCache, StaticCache

import tiny
from modeling_haplovl.layers.mixed_mask import create_mixed_mask, get_last_visible_positions
from pixelvl_core.errors import InputError

CACHE_FACTORIES = {
    "none": lambda config: None,
    "dynamic": lambda config: DynamicCache(),
    "static": lambda config: StaticCache(config, max_cache_len=200),
}


def get_hidden_states(model, inputs, **kwargs):
    output = model.model(**inputs, **{"use_cache": False, **kwargs})
    return torch.cat([output.pre_decoder_state, output.last_hidden_state], -1)


def get_placeholder_positions(model, inputs, modality="image"):
    return (inputs["input_ids"][0] == getattr(model.config, f"{modality}_token_id")).nonzero()[:, 0]


def test_mixed_mask_matches_expected_pattern(model):
    # padding, a word, two images of two, a word; then a packed sample of an image of two and a word
    last_visible = get_last_visible_positions(torch.tensor([2, 3, 4, 5, 7, 8]), [2, 2, 2], torch.Size([1, 10]))
    positions, padding = torch.tensor([[0, 0, 1, 2, 3, 4, 5, 0, 1, 2]]), torch.tensor([[0] + [1] * 9])
    mask = create_mixed_mask(model.config.pre_config, torch.zeros(1, 10, 1), padding, None, positions, last_visible)
    assert ["".join(".x"[is_visible] for is_visible in row) for row in mask[0, 0, 1:].tolist()] == [
        ".x........",
        ".xxx......",
        ".xxx......",
        ".xxxxx....",
        ".xxxxx....",
        ".xxxxxx...",
        ".......xx.",
        ".......xx.",
        ".......xxx",
    ]


@pytest.mark.parametrize("cache", CACHE_FACTORIES)
@pytest.mark.parametrize("backend", ["eager", "sdpa"])
def test_attention_is_bidirectional_within_image_and_causal_elsewhere(model, processor, backend, cache):
    inputs = tiny.encode_conversations(processor, tiny.create_conversation(images=[tiny.create_image(64, 64)]))
    expected, first = get_hidden_states(model, inputs), get_placeholder_positions(model, inputs)[0]
    model.set_attn_implementation(backend)

    def run_model(**overrides):
        return get_hidden_states(
            model, {**inputs, **overrides}, cache=CACHE_FACTORIES[cache](model.config), use_cache=cache != "none"
        )

    torch.testing.assert_close(run_model(), expected, atol=1e-4, rtol=1e-4)
    pixels, ids = inputs["pixel_values"].clone(), inputs["input_ids"].clone()
    pixels[-1] += 5
    ids[0, -1] = 9
    assert (run_model(pixel_values=pixels) - run_model())[0, first].abs().max() > 1e-3
    assert torch.equal(run_model(pixel_values=pixels)[0, :first], run_model()[0, :first])
    assert torch.equal(run_model(input_ids=ids)[0, :-1], run_model()[0, :-1])


def test_flex_attention_matches_sdpa_with_padding_and_caches(model, processor):
    inputs = tiny.encode_conversations(
        processor,
        [
            tiny.create_conversation(images=[tiny.create_image()]),
            tiny.create_conversation(videos=[tiny.create_frames(2)]),
        ],
    )
    is_token, expected = inputs["attention_mask"].bool(), get_hidden_states(model, inputs)
    model.set_attn_implementation("flex_attention")
    with torch.compiler.set_stance("force_eager"):  # compiling its CPU kernels takes minutes
        for make_cache in CACHE_FACTORIES.values():
            actual = get_hidden_states(model, inputs, cache=make_cache(model.config))
            torch.testing.assert_close(actual[is_token], expected[is_token], atol=1e-4, rtol=1e-4)


def test_unsupported_attention_backend_is_rejected(model_directory, model, processor):
    with pytest.raises(ValueError, match="does not support Flash Attention"):
        AutoModelForImageTextToText.from_pretrained(model_directory, attn_implementation="flash_attention_2")
    model.config._attn_implementation = "my_kernel"
    with pytest.raises(InputError, match="my_kernel attention cannot express"):
        model(**tiny.encode_conversations(processor, tiny.create_conversation()))


def test_inputs_incompatible_with_mask_are_rejected(model, processor):
    inputs = tiny.encode_conversations(processor, tiny.create_conversation(images=[tiny.create_image()]))
    length = inputs["input_ids"].shape[1]
    with pytest.raises(InputError, match="4-D attention_mask"):
        model(**{**inputs, "attention_mask": torch.ones(1, 1, length, length).tril().bool()})
    with pytest.raises(InputError, match="prefill_chunk_size"):
        model.generate(**inputs, prefill_chunk_size=4, max_new_tokens=1)
    first, ids = get_placeholder_positions(model, inputs)[0], inputs["input_ids"]
    ids[0, [0, first]] = ids[0, [first, 0]]
    with pytest.raises(InputError, match="not contiguous"):
        model(**inputs)


@pytest.mark.parametrize("modality", ["image", "video"])
def test_later_image_or_frame_does_not_affect_earlier_one(model, processor, modality):
    def run_model(second_seed):
        pair = [tiny.create_image(64, 64), tiny.create_image(64, 64, second_seed)]
        inputs = tiny.encode_conversations(
            processor, tiny.create_conversation(**{"images": pair} if modality == "image" else {"videos": [pair]})
        )
        positions = get_placeholder_positions(model, inputs, modality)
        return get_hidden_states(model, inputs)[0, positions].split(len(positions) // 2)

    (first, second, *_), (first_again, second_changed, *_) = run_model(1), run_model(2)
    assert torch.equal(first, first_again)
    assert (second - second_changed).abs().amax(1).min() > 1e-3


@pytest.mark.parametrize("with_mask_and_cache", [False, True])
def test_packed_samples_match_separate_samples(model, processor, with_mask_and_cache):
    chats = [
        tiny.create_conversation(images=[tiny.create_image()]),
        tiny.create_conversation("Hi"),
        tiny.create_conversation(videos=[tiny.create_frames(2)]),
    ]
    chats.append(tiny.create_conversation(images=[tiny.create_image(40, 90, 1), tiny.create_image(seed=2)]))
    packed = tiny.encode_conversations(processor, chats)
    is_token = packed.pop("attention_mask").bool()
    packed["input_ids"], packed["position_ids"] = (
        packed["input_ids"][is_token][None],
        (is_token.cumsum(1) - 1)[is_token][None],
    )
    if with_mask_and_cache:
        packed["attention_mask"] = torch.ones_like(packed["input_ids"])
    expected = torch.cat([get_hidden_states(model, tiny.encode_conversations(processor, chat)) for chat in chats], 1)
    torch.testing.assert_close(
        get_hidden_states(model, packed, use_cache=with_mask_and_cache), expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_image_after_cached_text_matches_single_forward_pass(model, processor, cache):
    inputs = tiny.encode_conversations(processor, tiny.create_conversation(images=[tiny.create_image()]))
    ids, cache = inputs["input_ids"], CACHE_FACTORIES[cache](model.config)
    model(input_ids=ids[:, :2], cache=cache)
    actual = model(**{**inputs, "input_ids": ids[:, 2:]}, cache=cache).logits
    torch.testing.assert_close(actual, model(**inputs).logits[:, 2:], atol=1e-4, rtol=1e-4)
