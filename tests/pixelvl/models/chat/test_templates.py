"""Every vision template that TRL ships, against its own rendering by the tokenizer."""

import re
from functools import cache
from importlib.resources import files

import pytest
import transformers as hf

from pixelvl.models.chat.rendering import ChatRenderer
from pixelvl.models.chat.response_format import get_response_format
from pixelvl.models.chat.response_parser import ResponseParser, ResponseStream, get_stop_token_ids
from pixelvl.models.chat.thinking import is_thinking, require_trainable_reasoning, set_thinking_mode
from pixelvl.models.chat.training_sequences import build_training_sequences
from pixelvl_core.errors import InputError
from tiny_families import create_tokenizer, read_trl_template

TEMPLATE_NAMES = sorted(
    file.name.removesuffix(".jinja")
    for file in files("trl").joinpath("chat_templates").iterdir()
    if file.name.endswith(".jinja") and "image" in file.read_text(encoding="utf-8")
)
_TOKEN = re.compile(r"<[|\uff5c][^<>'\"{} ]+>|<[\w/]+\|>|<(?:start|end)_of_\w+>|</s>|\[/?[A-Z_]{3,}\]|</?think>")


@cache
def create_template_tokenizer(name):
    return create_tokenizer(sorted({"<image>", *_TOKEN.findall(read_trl_template(name))}), "<eos>", "<bos>")


def create_processor(name, thinking=None):
    tokenizer, template = create_template_tokenizer(name), read_trl_template(name)
    processor = hf.LlavaProcessor(hf.CLIPImageProcessor(), tokenizer, chat_template=template)
    set_thinking_mode(processor, thinking)
    return processor


def create_message(role, text, **fields):
    return {"role": role, "content": [{"type": "text", "text": text}], **fields}


def create_conversation(has_reasoning):
    conversation = []
    for question, answer in (("Colour?", "Red."), ("Shape?", "Square."), ("Size?", "Small.")):
        reasoning = {"reasoning_content": f"I see {answer}"} if has_reasoning else {}
        conversation += [create_message("user", question), create_message("assistant", answer, **reasoning)]
    conversation[0]["content"].insert(0, {"type": "image"})
    return conversation


def get_trained_responses(processor, conversation):
    """Return the (prompt ids, response ids) of each trained answer."""
    sequences = build_training_sequences(ChatRenderer(processor), conversation)
    return [
        (sequence.token_ids[:start], sequence.token_ids[start:end])
        for sequence in sequences
        for start, end in sequence.answer_spans
    ]


def create_parser(processor):
    return ResponseParser(processor, get_stop_token_ids(processor, hf.GenerationConfig()))


@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_each_answer_follows_its_inference_prompt_and_parses_back(name):
    cases = [(False, False)]
    if get_response_format(create_processor(name)).supports_reasoning:
        cases += [(True, False), (True, True)]
    for thinking, has_reasoning in cases:
        processor, conversation = create_processor(name, thinking), create_conversation(has_reasoning)
        assert is_thinking(processor) == thinking
        parser, responses = create_parser(processor), get_trained_responses(processor, conversation)
        for turn, (prompt_ids, response_ids) in zip((1, 3, 5), responses, strict=True):
            prompt = processor.apply_chat_template(conversation[:turn], add_generation_prompt=True)
            assert prompt_ids == processor.tokenizer.encode(prompt, add_special_tokens=False)
            answer = conversation[turn]["content"][0]["text"]
            expected = (answer, conversation[turn].get("reasoning_content", ""), False)
            assert parser.parse_tokens(response_ids) == expected
            assert parser.parse_tokens(response_ids[:-1]).is_cut_short

            stream = ResponseStream()
            parses = (parser.parse_tokens(response_ids[:end], is_partial=True) for end in range(len(response_ids) + 1))
            answers, reasonings, _ = zip(*map(stream.get_chunk, parses), strict=True)
            assert ("".join(answers), "".join(reasonings)) == expected[:2]


@pytest.mark.parametrize(
    ("name", "thinking", "reasoning", "prompt_end", "response"),
    [
        ("qwen3_5_think", False, None, "assistant\n<think>\n\n</think>\n\n", "Red.<|im_end|>"),
        ("qwen3_5_think", True, None, "assistant\n<think>\n", "\n</think>\n\nRed.<|im_end|>"),
        ("qwen3_5_nothink", True, "Hm", "assistant\n<think>\n", "Hm\n</think>\n\nRed.<|im_end|>"),
        ("gemma4_v10", False, None, "model\n<|channel>thought\n<channel|>", "Red.<turn|>"),
        ("gemma4_v10", True, "Hm", "<|turn>model\n", "<|channel>thought\nHm\n<channel|>Red.<turn|>"),
        ("glm5_3_flash", False, None, "<|assistant|><think></think>", "Red.<|user|>"),
        ("mistral_medium_3_5", True, "Hm", '"high"}[/MODEL_SETTINGS][INST]Q[/INST]', "[THINK]Hm[/THINK]Red.<eos>"),
        ("smolvlm", None, None, "Assistant:", " Red.<end_of_utterance>"),
    ],
)
def test_prompt_and_response_match_the_models_format(name, thinking, reasoning, prompt_end, response):
    processor, fields = create_processor(name, thinking), {"reasoning_content": reasoning} if reasoning else {}
    conversation = [create_message("user", "Q"), create_message("assistant", "Red.", **fields)]
    ((prompt_ids, response_ids),) = get_trained_responses(processor, conversation)
    assert processor.decode(prompt_ids).endswith(prompt_end)
    assert processor.decode(response_ids) == response


@pytest.mark.parametrize(
    ("name", "count"), [("qwen3_vl", 1), ("smolvlm", 1), ("qwen3_8", 1), ("gemma4_v5", 1), ("qwen3_5_think", 3)]
)
def test_conversation_is_split_only_if_the_template_rewrites_earlier_turns(name, count):
    renderer = ChatRenderer(create_processor(name, thinking=False))
    assert len(build_training_sequences(renderer, create_conversation(has_reasoning=False))) == count


def test_answer_that_merges_with_the_prompts_last_token_keeps_the_prompt():
    processor = create_processor("qwen3_vl")
    conversation = [create_message("user", "Q"), create_message("assistant", "\nRed.")]
    ((prompt_ids, response_ids),) = get_trained_responses(processor, conversation)
    assert len(processor.tokenizer.encode("\n\n")) == 1
    assert prompt_ids == processor.tokenizer.encode("<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n")
    assert processor.decode(response_ids) == "\nRed.<|im_end|>"


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma4_v10"])
def test_inline_reasoning_is_trained_in_every_turn(name):
    processor, inline = create_processor(name, thinking=True), create_conversation(has_reasoning=True)
    for message in inline[1::2]:
        part = message["content"][0]
        part["text"] = f"<think>{message.pop('reasoning_content')}</think>\n{part['text']}"
    expected = get_trained_responses(processor, create_conversation(has_reasoning=True))
    assert get_trained_responses(processor, inline) == expected
    with pytest.raises(InputError, match="thinking is off"):
        require_trainable_reasoning(create_processor(name, thinking=False), inline)


def test_unclosed_reasoning_is_refused_in_training_and_is_no_answer_in_output():
    processor = create_processor("qwen3_5_think", thinking=True)
    with pytest.raises(InputError, match="no answer after </think>"):
        get_trained_responses(processor, [create_message("user", "Q"), create_message("assistant", "<think>Red.")])
    assert create_parser(processor).parse_tokens(processor.tokenizer.encode("It is Red.")) == ("", "It is Red.", True)


def test_thinking_is_refused_for_a_template_without_it():
    assert create_processor("qwen3_vl", thinking=False).chat_template == read_trl_template("qwen3_vl")
    with pytest.raises(InputError, match="no thinking mode"):
        create_processor("qwen3_vl", thinking=True)


def test_stored_mode_is_only_a_default():
    processor, question = create_processor("glm5_3_flash", thinking=False), [create_message("user", "Q")]
    expected = create_processor("glm5_3_flash").apply_chat_template(question, add_generation_prompt=True)
    assert processor.apply_chat_template(question, add_generation_prompt=True, enable_thinking=True) == expected
    set_thinking_mode(processor, True)
    assert processor.apply_chat_template(question, add_generation_prompt=True) == expected


def test_consecutive_user_messages_are_merged_if_the_template_needs_alternation():
    processor, answer = create_processor("gemma3"), create_message("assistant", "Red.")
    separate = [create_message("user", "Look."), create_message("user", "Colour?"), answer]
    merged = [create_message("user", "Look.\n\nColour?"), answer]
    assert get_trained_responses(processor, separate) == get_trained_responses(processor, merged)
