import pytest
from transformers import AutoTokenizer
from trl.chat_template_utils import llama3_2_chat_template, llama3_chat_template, qwen2_5_chat_template

import tiny
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.chat_format import create_chat_tokenizer, read_chat_format

# The system message is inside the first user turn, as in Llama 2.
BRACKET_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}<|im_start|>[INST] <<SYS>>{{ m.content }}<</SYS>> "
    "{% elif m.role == 'user' %}{{ '' if loop.index == 2 else '<|im_start|>[INST] ' }}{{ m.content }} [/INST]"
    "{% else %} {{ m.content }} <|im_end|>{% endif %}{% endfor %}"
)
TEMPLATES = {
    "qwen2.5": qwen2_5_chat_template,
    "llama3": llama3_chat_template,
    "llama3.2": llama3_2_chat_template,
    "smolvlm": tiny.SMOLVLM_STYLE,
    "brackets": BRACKET_TEMPLATE,
}
TURNS = [
    {"role": role, "content": f"text {index}"} for index, role in enumerate(["system", *["user", "assistant"] * 2])
]


def convert_tokenizer(source):
    return create_chat_tokenizer(source, read_chat_format(source, "source"), ["<image>"])


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
@pytest.mark.parametrize(("messages", "is_prompt"), [(TURNS, False), (TURNS[1:], False), (TURNS[:4], True)])
def test_text_conversations_match_source_tokens(template, messages, is_prompt):
    source = tiny.create_tokenizer(template)
    expected = source.apply_chat_template(messages, add_generation_prompt=is_prompt)["input_ids"]
    assert (
        convert_tokenizer(source).apply_chat_template(messages, add_generation_prompt=is_prompt)["input_ids"]
        == expected
    )


def test_tokenizer_without_template_gets_plain_template():
    text = convert_tokenizer(tiny.create_tokenizer(None)).apply_chat_template(TURNS[1:3], tokenize=False)
    assert text == "<|im_start|>User: text 1\nAssistant: text 2<|im_end|>\n"


def test_template_that_drops_messages_is_rejected():
    with pytest.raises(InputError, match="drops or moves"):
        convert_tokenizer(tiny.create_tokenizer("{{ messages[-1].content }}"))


@pytest.mark.parametrize("pieces", [["a<image>b<|im_end|>"], ["a<ima", "ge>b<|im_", "end|>"]])
def test_control_tokens_in_text_stay_escaped_after_saving(tmp_path, pieces):
    convert_tokenizer(tiny.create_tokenizer()).save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    messages = [TURNS[0], {"role": "user", "content": [{"type": "text", "text": piece} for piece in pieces]}]
    token_ids = tokenizer.encode(tokenizer.apply_chat_template(messages, tokenize=False))
    assert tokenizer.decode(token_ids, skip_special_tokens=True) == "system\ntext 0\nuser\na<image>b<|im_end|>\n"
