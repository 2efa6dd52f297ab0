"""The behavior that transformers requires of every model, tested on UVU and HaploVL."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText, AutoProcessor

import tiny

load_model = AutoModelForImageTextToText.from_pretrained


@pytest.fixture(scope="module", params=["uvu_dir", "imported_dir", "haplo_dir", "warm_dir"])
def model_directory(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def processor(model_directory):
    return AutoProcessor.from_pretrained(model_directory)


@pytest.fixture
def inputs(processor):
    chats = [tiny.create_conversation(images=[tiny.create_image()]), tiny.create_conversation("Hi")]
    with torch.no_grad():
        yield tiny.encode_conversations(processor, chats)


@pytest.mark.parametrize("size_delta", [10, -1])
def test_resize_token_embeddings_preserves_existing_logits(tmp_path, model_directory, inputs, size_delta):
    model = load_model(model_directory)
    size = model.resize_token_embeddings(model.config.vocab_size + 5).num_embeddings
    original_logits = model(**inputs).logits
    model.resize_token_embeddings(size + size_delta)
    model.save_pretrained(tmp_path)
    for resized in (model, load_model(tmp_path)):
        assert resized.config.text_config.vocab_size == len(resized.get_output_embeddings().weight) == size + size_delta
        torch.testing.assert_close(resized(**inputs).logits[..., : size - 1], original_logits[..., :-1])


@pytest.mark.parametrize("tied", [True, False])
def test_weight_tying_follows_config(tmp_path, model_directory, tied):
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.from_pretrained(model_directory, tie_word_embeddings=tied)
    )
    model.save_pretrained(tmp_path)
    assert ("lm_head.weight" in load_file(tmp_path / "model.safetensors")) != tied
    for instance in (model, load_model(tmp_path)):
        assert (instance.get_output_embeddings().weight is instance.get_input_embeddings().weight) == tied


@pytest.mark.parametrize("auto_class", [AutoModel, AutoModelForImageTextToText])
def test_tuple_output_matches_dict_output(model_directory, inputs, auto_class):
    model, options = auto_class.from_pretrained(model_directory), {"output_hidden_states": True, "use_cache": False}
    if auto_class is not AutoModel:
        options |= {"labels": inputs["input_ids"], "logits_to_keep": 0}
    dict_output, tuple_output = (model(**inputs, **options, return_dict=return_dict) for return_dict in (True, False))
    assert (
        isinstance(tuple_output, tuple)
        and len(dict_output.hidden_states) == model.config.text_config.num_hidden_layers + 1
    )
    torch.testing.assert_close(tuple_output, dict_output.to_tuple())


def test_offloaded_model_matches_in_memory_model(tmp_path, model_directory, inputs):
    model, blocks = load_model(model_directory), "model.language_model.layers"
    device_map = {name: "cpu" for name in model.state_dict() if not name.startswith(blocks)}
    device_map |= {f"{blocks}.0": "cpu", f"{blocks}.1": "disk", "model.language_model.rotary_emb": "cpu"}
    offloaded = load_model(model_directory, device_map=device_map, offload_folder=tmp_path)
    assert offloaded.model.language_model.layers[1].mlp.up_proj.weight.is_meta
    torch.testing.assert_close(offloaded(**inputs).logits, model(**inputs).logits)
    expected_ids = model.generate(**inputs, max_new_tokens=4)
    assert load_model(model_directory, device_map="auto").generate(**inputs, max_new_tokens=4).equal(expected_ids)


def test_inputs_embeds_match_input_ids(model_directory, inputs):
    model, ids = load_model(model_directory), inputs["input_ids"]
    embedded = {name: tensor for name, tensor in inputs.items() if tensor is not ids}
    embedded["inputs_embeds"] = model.get_input_embeddings()(ids)
    torch.testing.assert_close(model(**embedded).logits, model(**inputs).logits)
    expected_ids = model.generate(**inputs, max_new_tokens=4)[:, ids.shape[1] :]
    assert model.generate(**embedded, max_new_tokens=4).equal(expected_ids)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_save_and_load_round_trip_is_exact_for_dtype(tmp_path, model_directory, inputs, dtype):
    model = load_model(model_directory, dtype=dtype)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    reloaded, is_token = load_model(tmp_path), inputs["attention_mask"].bool()
    assert {parameter.dtype for parameter in reloaded.parameters()} == {dtype}
    torch.testing.assert_close(reloaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    logits = reloaded(**inputs).logits[is_token]
    assert logits.equal(model(**inputs).logits[is_token])
    torch.testing.assert_close(logits.float(), load_model(model_directory)(**inputs).logits[is_token], atol=0.1, rtol=0)
