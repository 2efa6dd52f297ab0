"""Each request gets the tokens that `generate` gives it alone, under seeded random schedules."""

import random
from unittest.mock import Mock

import pytest
import torch

import tiny
from pixelvl.engine import kv_cache, prefill, slot_runner
from pixelvl.engine.engine import Engine
from pixelvl.engine.sampling_params import SamplingParams
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl_core.errors import InputError
from tiny_families import BUILDERS

IMAGES = [tiny.create_image(96, 64, 0), tiny.create_image(64, 96, 1)]
FIRST_TURN = tiny.create_conversation("First?", IMAGES[:1], "red")
CONVERSATIONS = [
    tiny.create_conversation("Hi"),
    tiny.create_conversation("A question without any image, which is longer than the others. " * 2),
    tiny.create_conversation("What?", IMAGES[:1]),
    tiny.create_conversation("Another, longer question?", IMAGES[:1]),
    tiny.create_conversation("What?", IMAGES[1:]),
    [*FIRST_TURN, *tiny.create_conversation("Second?")],
    [*FIRST_TURN, *tiny.create_conversation("And this?", IMAGES[1:])],
]
MAX_TOKENS = 8
STATIC_KINDS = ("qwen4", "llava_next")
KINDS = [*BUILDERS, "qwen3_vl_moe", "qwen3_5_moe", "gemma4_unified", "uvu_dir", "haplo_dir", "warm_dir"]


def generate_alone(model, processor, conversation):
    """Return the ids from transformers' `generate`, and the log-probability of each."""
    inputs = VisionLanguageModel(model, processor).encode_prompt(conversation).inputs
    options = {"do_sample": False, "repetition_penalty": 1.0, "output_scores": True, "return_dict_in_generate": True}
    output = model.generate(**inputs, max_new_tokens=MAX_TOKENS, **options)
    token_ids = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    return token_ids, [
        float(scores[0].log_softmax(0)[token_id]) for scores, token_id in zip(output.scores, token_ids, strict=True)
    ]


def run_until_finished(engine):
    while engine.unfinished_count:
        engine.step()


@pytest.mark.parametrize("kind", KINDS)
def test_requests_match_generate_under_random_schedules(load_kind, monkeypatch, kind):
    model, processor = load_kind(kind)
    expected = [generate_alone(model, processor, conversation) for conversation in CONVERSATIONS]
    batch_sizes = []
    model.lm_head.register_forward_hook(lambda _, args, output: batch_sizes.append(output.shape[:2].numel()))
    for seed, token_budget in enumerate((2048, 7)):  # the small budget splits prompts into chunks
        for module in (prefill, slot_runner):
            monkeypatch.setattr(module, "STEP_TOKEN_BUDGET", token_budget)
        monkeypatch.setattr(slot_runner, "_CAPACITY_STEP", 4)
        generator = random.Random(seed)
        engine = Engine(model, processor, batch_size=3)
        order = generator.sample([*range(len(CONVERSATIONS))] * 2, 2 * len(CONVERSATIONS))
        requests, returned = {}, []
        while order or engine.unfinished_count:
            for _ in range(min(len(order), generator.choice([0, 0, 1, 3]))):
                index = order.pop()
                params = SamplingParams(max_new_tokens=generator.randint(1, MAX_TOKENS), logprobs=True)
                requests[engine.add_request(engine.encode_prompt(CONVERSATIONS[index]), params)] = index
            if requests and generator.random() < 0.15:
                engine.abort(generator.choice(list(requests)[-3:]))
            returned += engine.step()

        assert sorted(map(id, returned)) == sorted(map(id, requests))
        for request, index in requests.items():
            length = len(request.generated) if request.finish_reason == "abort" else request.params.max_new_tokens
            token_ids, log_probs = (values[:length] for values in expected[index])
            assert request.get_completion().token_ids == token_ids
            assert [token.log_prob for token in request.generated] == pytest.approx(log_probs, abs=1e-4)
            assert bool(request.cached_length) == (kind not in STATIC_KINDS) or request.finish_reason == "abort"
    assert max(batch_sizes) == 3


@pytest.mark.parametrize("kind", ["haplo_dir", "qwen3_5", "qwen4"])
def test_seeded_sample_does_not_depend_on_the_batch(load_kind, kind):
    loaded = load_kind(kind)

    def sample(batch_size):
        engine = Engine(*loaded, batch_size=batch_size)
        prompts = [engine.encode_prompt(conversation) for conversation in CONVERSATIONS[2:5]]
        requests = [
            engine.add_request(prompts[seed // 2], SamplingParams(max_new_tokens=5, temperature=1.0, seed=seed))
            for seed in range(6)
        ]
        run_until_finished(engine)
        return [tuple(request.generated_ids) for request in requests]

    assert sample(1) == sample(4) and len(set(sample(4))) == 6


@pytest.mark.parametrize("kind", ["uvu_dir", "qwen3_5"])
def test_short_request_is_admitted_at_the_next_step_and_samples_share_a_prefill(load_kind, kind):
    model, processor = load_kind(kind)
    engine = Engine(model, processor)
    long_params = SamplingParams(max_new_tokens=100, min_new_tokens=100)
    long_request = engine.add_request(engine.encode_prompt(CONVERSATIONS[0]), long_params)
    engine.step()
    prompt, shapes = engine.encode_prompt(CONVERSATIONS[2]), []
    model.get_input_embeddings().register_forward_hook(lambda _, args, output: shapes.append(tuple(args[0].shape)))
    requests = [engine.add_request(prompt, SamplingParams(max_new_tokens=1, temperature=1.0)) for _ in range(4)]
    assert set(engine.step()) == set(requests) and not long_request.is_finished
    assert shapes == [(1, len(prompt.token_ids)), (1, 1)]


def test_token_budget_limits_concurrency_without_starving_a_long_request(load_kind):
    engine = Engine(*load_kind("uvu_dir"), max_cache_tokens=120)
    prompt = engine.encode_prompt(CONVERSATIONS[0])
    limits = [40 - len(prompt.token_ids)] * 4 + [150, 1]
    requests = [
        engine.add_request(prompt, SamplingParams(max_new_tokens=limit, min_new_tokens=limit)) for limit in limits
    ]
    running_counts, finished = [], []
    while engine.unfinished_count:
        finished += engine.step()
        running_counts.append(engine.running_count)
    assert max(running_counts) == 3 and finished[-2:] == requests[-2:]
    assert [len(request.generated) for request in requests] == limits


@pytest.mark.parametrize("kind", ["uvu_dir", "qwen4"])
def test_failing_prompt_ends_only_its_own_request(load_kind, kind):
    model, processor = load_kind(kind)
    expected, _ = generate_alone(model, processor, CONVERSATIONS[0])
    engine = Engine(model, processor)
    prompts = [engine.encode_prompt(CONVERSATIONS[index]) for index in (0, 2)]
    prompts[1].inputs["pixel_values"] = prompts[1].inputs["pixel_values"][..., :-1]
    valid, invalid = (engine.add_request(prompt, SamplingParams(max_new_tokens=MAX_TOKENS)) for prompt in prompts)
    run_until_finished(engine)
    assert valid.get_completion().token_ids == expected
    with pytest.raises((RuntimeError, InputError)):
        invalid.get_completion()


def test_changed_file_is_read_again(load_kind, tmp_path):
    engine, file = Engine(*load_kind("uvu_dir")), tmp_path / "camera.png"
    pixel_values = []
    for seed in (0, 1):
        tiny.create_image(64, 64, seed).save(file)
        pixel_values.append(engine.encode_prompt(tiny.create_conversation("What?", [str(file)])).inputs["pixel_values"])
    assert not torch.equal(*pixel_values)


def test_aborted_waiting_request_does_not_block_the_queue(load_kind):
    engine = Engine(*load_kind("uvu_dir"), max_cache_tokens=200)
    prompt = engine.encode_prompt(CONVERSATIONS[0])
    requests = [engine.add_request(prompt, SamplingParams(max_new_tokens=n, min_new_tokens=n)) for n in (50, 900, 1)]
    engine.step()
    engine.abort(requests[1])
    assert set(engine.step()) == set(requests[1:])


def test_failed_allocation_ends_only_the_new_request(load_kind, monkeypatch):
    model, processor = load_kind("uvu_dir")
    expected, _ = generate_alone(model, processor, CONVERSATIONS[0])
    engine, params = Engine(model, processor), SamplingParams(max_new_tokens=MAX_TOKENS)
    prompt = engine.encode_prompt(CONVERSATIONS[0])
    first = engine.add_request(prompt, params)
    engine.step()
    with monkeypatch.context() as patch:
        patch.setattr(kv_cache, "_allocate_buffer", Mock(side_effect=torch.OutOfMemoryError))
        failed = engine.add_request(prompt, params)
        engine.step()
    monkeypatch.setattr(kv_cache.SlotCache, "copy_state", Mock(side_effect=torch.OutOfMemoryError))
    last = engine.add_request(prompt, params)
    run_until_finished(engine)
    assert isinstance(failed.error, torch.OutOfMemoryError)
    assert first.get_completion().token_ids == last.get_completion().token_ids == expected


@pytest.mark.parametrize("kind", ["uvu_dir", "qwen3_vl"])
def test_video_frames_count_against_the_pixel_budget(load_kind, kind):
    engine = Engine(*load_kind(kind), max_decoded_pixels=2 * 64 * 64)
    videos = [[tiny.create_image(side, side, seed) for seed in range(2)] for side in (256, 64)]
    large, small = (engine.encode_prompt(tiny.create_conversation("Hi", videos=[video])) for video in videos)
    assert large.token_ids == small.token_ids
