import pytest
import torch

import tiny
from pixelvl.early_fusion import word_map
from pixelvl.loading import load_model, load_processor
from pixelvl_core.errors import InputError


@pytest.mark.parametrize("model_name", ["haplo_dir", "warm_dir"])
def test_word_map_is_uniform_over_visible_tokens_with_zero_queries(request, model_name):
    directory = request.getfixturevalue(model_name)
    model, processor = load_model(directory).requires_grad_(False), load_processor(directory)
    for weight in model.model.pre_decoder.layers[1].self_attn.q_proj.parameters():
        weight.zero_()
    text = "Is <image> colourful, or a colour ?"
    result = word_map(model, processor, tiny.create_image(), text, "colour", layers=[1])

    chat = tiny.create_conversation(text, [tiny.create_image()])
    chat[0]["content"].insert(0, {"type": "text", "text": text})
    ids = tiny.encode_conversations(processor, chat, do_image_splitting=False)["input_ids"][0].tolist()
    (word,) = processor.tokenizer.encode(" colour")
    keys_for_word, keys_for_patch = (len(ids) - ids[::-1].index(token) for token in (word, processor.image_token_id))
    side = int(model.config.pre_config.frame_tokens**0.5)
    torch.testing.assert_close(result.word_to_patches, torch.full((side, side), 1 / keys_for_word))
    torch.testing.assert_close(result.patches_to_word, torch.full((side, side), 1 / keys_for_patch))
    assert model.config._attn_implementation == model.config.pre_config._attn_implementation == "sdpa"
    assert result.side_by_side().width > 3 * 512


def test_word_map_rejects_missing_word_layer_or_pre_decoder(haplo_dir, model, processor):
    arguments = (load_model(haplo_dir), load_processor(haplo_dir), tiny.create_image(), "A red cup")
    with pytest.raises(InputError, match="'blue' is not a word in"):
        word_map(*arguments, "blue")
    with pytest.raises(InputError, match="0 to 1"):
        word_map(*arguments, "red", layers=[2])
    with pytest.raises(InputError, match="no pre-decoder"):
        word_map(model, processor, tiny.create_image(), "A red cup", "red")
