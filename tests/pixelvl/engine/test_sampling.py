"""Sampling settings and grammars, against values worked by hand and independent validators."""

import json
import math
import re
from collections import Counter
from contextlib import contextmanager

import jsonschema
import pytest
import torch

import tiny
from pixelvl.engine.engine import Engine
from pixelvl.engine.grammar import Grammar
from pixelvl.engine.sampling_params import SamplingParams
from pixelvl.generation.batches import answer_batch, generate_responses
from pixelvl.generation.chat import Chat
from pixelvl.models.collation import append_tokens
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl_core.errors import InputError

QUESTION = tiny.create_conversation("What?", [tiny.create_image()])
SCHEMA = {
    "type": "object",
    "properties": {
        "the_total_of_this_receipt": {"type": "integer", "minimum": 0, "maximum": 99},
        "vendor": {"type": "string", "maxLength": 4},
        "tags": {"type": "array", "items": {"enum": ["a", "né"]}, "maxItems": 2},
    },
    "required": ["the_total_of_this_receipt", "vendor", "tags"],
    "additionalProperties": False,
}


@contextmanager
def fix_logits(model, logits_by_id):
    """Within the block every position has these logits, and -inf for the other tokens."""

    def replace_output(module, args, output):
        output = torch.full_like(output, -torch.inf)
        output[..., list(logits_by_id)] = torch.tensor(list(logits_by_id.values()))
        return output

    with model.lm_head.register_forward_hook(replace_output):
        yield


def complete(loaded, **options):
    return generate_responses(*loaded, [QUESTION], **options)[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.5, 0.3, 0.2]),
        ({"temperature": 0.5}, [25 / 38, 9 / 38, 4 / 38]),
        ({"top_k": 2}, [5 / 8, 3 / 8, 0]),
        ({"top_p": 0.7}, [5 / 8, 3 / 8, 0]),
        ({"top_p": 0}, [1, 0, 0]),
        ({"min_p": 0.5}, [5 / 8, 3 / 8, 0]),
        ({"logit_bias": {102: math.log(4)}}, [5 / 16, 3 / 16, 8 / 16]),
    ],
)
def test_sample_frequencies_match_the_distribution(load_kind, options, expected):
    model, processor = load_kind("uvu_dir")
    engine = Engine(model, processor, batch_size=200)
    prompt = engine.encode_prompt(QUESTION)
    with fix_logits(model, {100: math.log(0.5), 101: math.log(0.3), 102: math.log(0.2)}):
        settings = {"max_new_tokens": 5, "temperature": 1.0} | options
        requests = [engine.add_request(prompt, SamplingParams(**settings, seed=seed)) for seed in range(200)]
        while engine.unfinished_count:
            engine.step()
    counts = Counter(token_id for request in requests for token_id in request.generated_ids)
    assert [counts[token_id] / 1000 for token_id in (100, 101, 102)] == pytest.approx(expected, abs=0.05)
    assert [counts[token_id] > 0 for token_id in (100, 101, 102)] == [probability > 0 for probability in expected]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"presence_penalty": 1.5}, [100, 101, 100, 100, 100]),  # 3 -> 1.5 and 2 -> 0.5
        ({"frequency_penalty": 0.75}, [100, 100, 101, 100, 101]),  # 3, 2.25, 1.5, 0.75 against 2, 1.25
    ],
)
def test_penalties_match_hand_calculation(load_kind, options, expected):
    loaded = load_kind("uvu_dir")
    with fix_logits(loaded[0], {100: 3.0, 101: 2.0}):
        assert complete(loaded, max_new_tokens=5, **options).token_ids == expected


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 1},
        {"num_beams": 3},
        {"prompt_lookup_num_tokens": 3},
        {"bad_words_ids": [[100]]},
    ],
)
def test_options_of_generate_give_its_tokens(load_kind, options):
    model, processor = load_kind("uvu_dir")
    inputs = VisionLanguageModel(model, processor).encode_prompt(QUESTION).inputs
    expected = model.generate(**inputs, max_new_tokens=12, **options)[0, inputs["input_ids"].shape[1] :].tolist()
    assert complete((model, processor), max_new_tokens=12, **options).token_ids == expected


@pytest.mark.parametrize("kind", ["haplo_dir", "smolvlm", "qwen3_vl", "qwen3_5", "qwen4", "gemma4", "llava"])
def test_constrained_answers_are_valid_and_do_not_depend_on_the_batch(load_kind, kind):
    loaded = load_kind(kind)
    options = {"grammar": Grammar(json_schema=SCHEMA), "temperature": 1.0, "max_new_tokens": 200, "thinking": False}
    answers = answer_batch(*loaded, [QUESTION] * 3, seed=0, **options)
    for answer in answers:
        jsonschema.validate(json.loads(answer), SCHEMA)
    assert len(set(answers)) == 3 and answer_batch(*loaded, [QUESTION], seed=2, **options) == answers[2:]
    chat = Chat(*loaded, temperature=1.0, seed=0, thinking=False)
    assert re.fullmatch(r"\d{2}/[a-c]", chat.ask("Date?", grammar=Grammar(regex=r"\d{2}/[a-c]")))
    choices = ['say "hi"', "a\\b", "é|x"]
    assert chat.ask("Which?", grammar=Grammar(choices=choices)) in choices


@pytest.mark.parametrize("kind", ["warm_dir", "qwen3_vl", "gemma3"])
def test_forced_tokens_take_no_step_and_later_tokens_see_them(load_kind, kind):
    model, processor = load_kind(kind)
    engine = Engine(model, processor)
    prompt, head_calls = engine.encode_prompt(QUESTION), []
    grammar = Grammar(regex="the first long key: [a-z] and the second long key: [a-z]")
    with model.lm_head.register_forward_hook(lambda _, args, output: head_calls.append(output[0, -1].clone())):
        request = engine.add_request(prompt, SamplingParams(grammar=grammar, max_new_tokens=99))
        while engine.unfinished_count:
            engine.step()
    assert len(head_calls) <= 4 < len(request.generated) // 4

    with torch.no_grad():
        expected = model(**append_tokens(prompt.inputs, request.generated_ids)).logits[0, request.cached_length - 1]
    torch.testing.assert_close(head_calls[-1], expected, atol=1e-4, rtol=1e-4)


def test_grammar_with_a_special_token_is_refused(load_kind):
    with pytest.raises(InputError, match="special token"):
        complete(load_kind("qwen3_vl"), grammar=Grammar(regex=r"<\|box_start\|>[0-9]"))


def test_grammar_applies_after_the_reasoning(load_kind):
    model, processor = load_kind("qwen3_5")
    script = iter(processor.tokenizer.encode("Not JSON.\n</think>", add_special_tokens=False))

    def follow_script(module, args, output):
        token_id = next(script, None)
        return output if token_id is None else output.index_fill(-1, torch.tensor(token_id), 1e4)

    with model.lm_head.register_forward_hook(follow_script):
        completion = complete((model, processor), thinking=True, grammar=Grammar(choices=["yes", "no"]), logprobs=True)
    assert completion.reasoning == "Not JSON." and completion.answer in ("yes", "no") and not completion.is_cut_short
    assert "".join(token.text for token in completion.tokens) == completion.answer


def test_log_probabilities_are_normalised_over_the_grammar(load_kind):
    loaded = load_kind("uvu_dir")
    token_a, token_b, token_c = (loaded[1].tokenizer.convert_tokens_to_ids(letter) for letter in "abc")
    with fix_logits(loaded[0], {token_a: 1.0, token_b: 0.0, token_c: 9.0}):
        completion = complete(loaded, grammar=Grammar(choices=["x=a", "x=b"]), logprobs=True)
    assert completion.answer == "x=a"
    assert [(token.text, token.start) for token in completion.tokens if token.log_prob] == [("a", 2)]
    assert sum(token.log_prob for token in completion.tokens) == pytest.approx(math.log(math.e / (math.e + 1)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "exactly one"),
        ({"regex": "("}, "regex cannot be enforced"),
        ({"json_schema": {"type": "colour"}}, "json_schema cannot be enforced"),
        ({"choices": "abc"}, "list of non-empty strings"),
    ],
)
def test_invalid_grammar_is_refused(fields, message):
    with pytest.raises(InputError, match=message):
        Grammar(**fields)
