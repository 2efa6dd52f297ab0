"""Every way of generating against one answer at a time, without a cache."""

import pytest
import torch
from transformers import DynamicCache, TextIteratorStreamer

import tiny
from pixelvl.generation.batches import answer_batch
from pixelvl.generation.chat import Chat
from pixelvl.generation.compiling import compiled_step
from pixelvl.loading import load_for_inference
from pixelvl_core.errors import InputError

IMAGES = [tiny.create_image(96, 64, 0), tiny.create_image(64, 160, 1), tiny.create_image(80, 80, 2)]
CONVERSATIONS = [
    tiny.create_conversation("Hi"),
    tiny.create_conversation(images=IMAGES[:1]),
    tiny.create_conversation("And these two, what are they?", IMAGES[1:]),
]
FIXED_LENGTH = {"max_new_tokens": 6, "min_new_tokens": 6}


@pytest.fixture(params=["uvu_dir", "haplo_dir", "warm_dir"])
def loaded(request):
    return load_for_inference(request.getfixturevalue(request.param), device="cpu")


def generate_ids(model, processor, chats, **options):
    inputs = tiny.encode_conversations(processor, chats)
    return model.generate(**inputs, **FIXED_LENGTH | options)[:, inputs["input_ids"].shape[1] :]


def generate_uncached_text(model, processor, chat):
    return processor.decode(
        generate_ids(model, processor, [chat], use_cache=False)[0], skip_special_tokens=True
    ).strip()


@pytest.mark.parametrize("options", [{}, {"num_beams": 3, "num_return_sequences": 2}])
def test_padded_batch_equals_one_by_one(loaded, options):
    expected = torch.cat([generate_ids(*loaded, [chat], use_cache=False, **options) for chat in CONVERSATIONS])
    assert torch.equal(generate_ids(*loaded, CONVERSATIONS, **options), expected)
    assert torch.equal(generate_ids(*loaded, CONVERSATIONS, cache_implementation="static", **options), expected)


def test_sampling_and_streaming_equal_uncached(loaded):
    streamer, results = TextIteratorStreamer(loaded[1].tokenizer, skip_prompt=True), []
    for options in ({"use_cache": False}, {"streamer": streamer}):
        torch.manual_seed(0)
        results.append(generate_ids(*loaded, CONVERSATIONS[2:], do_sample=True, **options))
    assert torch.equal(*results) and "".join(streamer) == loaded[1].decode(results[0][0])


@pytest.mark.slow
def test_compiled_step_is_one_graph_for_every_turn(loaded):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled, plain = (
        Chat(*loaded, compile_config=compiled_step("cpu", backend=backend), **FIXED_LENGTH),
        Chat(*loaded, **FIXED_LENGTH),
    )
    for turn in (("What?", IMAGES[:1]), ("Why?", []), ("And this?", IMAGES[1:2])):
        assert compiled.ask(*turn) == plain.ask(*turn)
    assert len(graphs) == 1
    long = ("word " * 120, [])  # the cache grows
    assert compiled.ask(*long) == plain.ask(*long) and len(graphs) == 2


@pytest.mark.parametrize(("fixture_name", "device"), [("haplo_dir", "cpu"), ("haplo_dir", "cuda"), ("uvu_dir", "cuda")])
@pytest.mark.slow
def test_real_compiler_gives_the_same_answers(request, fixture_name, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    model, processor = load_for_inference(request.getfixturevalue(fixture_name), device=device)
    torch.compiler.reset()
    compiled, plain = Chat(model, processor, compile=True, **FIXED_LENGTH), Chat(model, processor, **FIXED_LENGTH)
    for turn in (("What?", IMAGES[:1]), ("Why?", []), ("And this?", IMAGES[1:2])):
        assert compiled.ask(*turn) == plain.ask(*turn)


def spy_on_encoding(model):
    views = []
    if model.config.model_type == "uvu":
        encode = model.model.get_image_features
        model.model.get_image_features = lambda pixels, grids, **kwargs: (
            views.append(len(grids)),
            encode(pixels, grids, **kwargs),
        )[1]
    else:
        model.model.pre_decoder.patch_embedding.register_forward_hook(
            lambda module, args, output: views.append(len(output))
        )
    return views


def test_conversation_reads_each_image_and_token_once(loaded, tmp_path):
    model, processor = loaded
    chat, messages = Chat(model, processor, system="Be <image> brief.", **FIXED_LENGTH), []
    messages.append({"role": "system", "content": [{"type": "text", "text": "Be <image> brief."}]})
    views, read_lengths = spy_on_encoding(model), []
    model.get_input_embeddings().register_forward_hook(
        lambda module, args, output: read_lengths.append(args[0].shape[1])
    )
    turns = [("Hi", []), ("What is <image>?", IMAGES[:2]), ("Sure?", []), ("", IMAGES[2:])]
    for text, images in turns:
        messages += tiny.create_conversation(text, images)
        expected = generate_uncached_text(model, processor, messages)
        views.clear(), read_lengths.clear()
        assert chat.ask(text, images, on_text=(chunks := []).append) == expected == "".join(chunks)
        assert sum(views) == len(images) and (
            len(messages) <= 4
            or read_lengths[0] < tiny.encode_conversations(processor, [messages]).input_ids.shape[1] - 5
        )
        messages.append({"role": "assistant", "content": [{"type": "text", "text": expected}]})
    chat.clear()
    assert chat.ask("Hi") == chat.messages[-1]["content"][0]["text"] == messages[2]["content"][0]["text"]


def test_video_in_a_conversation(loaded, tmp_path):
    model, _ = loaded
    frames = tiny.create_frames(3)
    media = {"images": frames} if model.config.model_type == "uvu" else {"videos": [frames]}
    assert Chat(*loaded, **FIXED_LENGTH).ask("Hi", videos=[frames]) == generate_uncached_text(
        *loaded, tiny.create_conversation("Hi", **media)
    )


def test_failed_turn_does_not_change_the_conversation(loaded):
    def interrupt(chunk):
        raise KeyboardInterrupt

    interrupted, plain = Chat(*loaded, **FIXED_LENGTH), Chat(*loaded, **FIXED_LENGTH)
    assert interrupted.ask("Hi", IMAGES[:1]) == plain.ask("Hi", IMAGES[:1])
    with pytest.raises(KeyboardInterrupt):
        interrupted.ask("That?", IMAGES[1:2], on_text=interrupt)
    with pytest.raises(InputError, match="does not exist"):
        interrupted.ask("That?", ["nothing.png"])
    assert interrupted.ask("That?", IMAGES[2:]) == plain.ask("That?", IMAGES[2:])


def test_generate_skips_the_media_that_its_cache_has_seen(loaded):
    model, processor = loaded
    first, cache = tiny.encode_conversations(processor, [CONVERSATIONS[1]]), DynamicCache(config=model.config)
    model(**first, cache=cache)
    messages = [
        *tiny.create_conversation(images=IMAGES[:1], answer="red"),
        *tiny.create_conversation("And?", IMAGES[1:2]),
    ]
    expected, views = generate_ids(model, processor, [messages], use_cache=False), spy_on_encoding(model)
    assert torch.equal(generate_ids(model, processor, [messages], cache=cache), expected) and views == [1]


def test_questions_about_one_image_share_its_cache(loaded):
    later = [*tiny.create_conversation("First?", IMAGES[:1], "red"), *tiny.create_conversation("Second?")]
    chats = [
        *CONVERSATIONS,
        tiny.create_conversation("Another, longer question?", IMAGES[:1]),
        later,
        tiny.create_conversation("Both?", IMAGES[1:]),
    ]
    expected, views = [generate_uncached_text(*loaded, chat) for chat in chats], spy_on_encoding(loaded[0])
    assert answer_batch(*loaded, chats, **FIXED_LENGTH) == expected and views == [3]
    assert answer_batch(*loaded, chats[:3], **FIXED_LENGTH) == expected[:3]


def test_context_bounds_the_prompt_and_the_answer(loaded):
    model, processor = loaded
    length = tiny.encode_conversations(processor, CONVERSATIONS[1:2])["input_ids"].shape[1]
    model.config.text_config.max_position_embeddings = length + 2
    assert generate_ids(model, processor, CONVERSATIONS[1:2], min_new_tokens=2).shape[1] == 2
    model.config.text_config.max_position_embeddings, views = length, spy_on_encoding(model)
    with pytest.raises(InputError, match=f"has {length} tokens.* holds {length}"):
        generate_ids(model, processor, CONVERSATIONS[1:2])
    assert not views


def test_placeholders_must_match_the_images(loaded):
    model, processor = loaded
    one, two = (tiny.encode_conversations(processor, [chat]) for chat in CONVERSATIONS[1:])
    with pytest.raises(InputError, match="no images were passed"):
        model.generate(one["input_ids"], max_new_tokens=1)
    with pytest.raises(InputError, match="image tokens and the images give"):
        model.generate(**{**two, "input_ids": one["input_ids"], "attention_mask": None}, max_new_tokens=1)
