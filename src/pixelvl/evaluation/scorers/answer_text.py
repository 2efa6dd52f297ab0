"""Extracts and normalises a short answer."""

import re
import unicodedata

NUMBER_PATTERN = re.compile(r"-?(?:\d+(?:\.\d+)?|\.\d+)(?:e[+-]?\d+)?")
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
NUMBER_WORD_TO_DIGITS = {word: str(value) for value, word in enumerate(_NUMBER_WORDS)} | {"none": "0"}
_REASONING_TAG_NAME = r"(?:think|thinking|thought|reasoning)"
# A chat template may open the block itself, and the token limit may truncate it.
_REASONING_BLOCK = re.compile(
    rf"\A.*[<\[◁]/{_REASONING_TAG_NAME}[>\]▷]|[<\[◁]{_REASONING_TAG_NAME}[>\]▷].*\Z", re.DOTALL | re.IGNORECASE
)
_TAGGED_ANSWER = re.compile(r"(?:<answer>|<\|begin_of_box\|>)(.*?)(?:</answer>|<\|end_of_box\|>|\Z)", re.DOTALL)
_FULL_WIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "\u3002\u3001\u3010\u3011", ".,[]"
)
_JSON_ANSWER = re.compile(r'[{,]\s*"answer": ?"([^"]*)"')
_MARKUP_SUBSTITUTIONS = (
    (re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}"), r"\1"),
    (re.compile(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}"), r"\1/\2"),
    (re.compile(r"\$+([^$]*)\$+(?!\d)"), r"\1"),
    (re.compile(r"\\[()\[\],!]|\\(?=[%$])|\*\*|`"), ""),
)
_ANSWER_PREFIX = re.compile(
    r"\b(?:answer|(?:correct|right|best) (?:option|choice))(?: is\b:?|\s*:| - )\s*|\bI (?:choose|pick|select) "
    r"|(?:正确|正確)?答案(?:(?:是|为|為|选|選)\s*:?|\s*[:\uff1a])\s*",
    re.IGNORECASE,
)
_ARTICLE = re.compile(r"\b(?:an|the) (?=\w)")
_ARTICLE_A = re.compile(r"(?:\ba|^\W*A) (?=\w)")  # inside a text, a capital is a letter, as in "vitamin A deficiency"
_EXPONENT = re.compile(r"(?<=\d)(?=[\u2070\u00b9\u00b2\u00b3\u2074-\u207b])")
_SUBSCRIPT_OR_FRACTION = re.compile(r"(?<=\d)(?=[\u2080-\u2089\u00bc-\u00be\u2150-\u215e])")
# A number, a word, or a symbol that changes the meaning, as in A-, C#, 2*3 and x < 5.
_TOKEN = re.compile(
    rf"(?<![\d.])(?:(?<!\w)|(?=\d)){NUMBER_PATTERN.pattern}|[^\W\d_]+|[<>=+#^≤≥≠€£¥]|(?<=\d)[*/:]|(?<=\w)-(?!\w)|\d+"
)


def strip_reasoning(text: str) -> str:
    """Remove a reasoning block such as `<think>...</think>`, even if one of its tags is missing."""
    return _REASONING_BLOCK.sub("", text).strip()


def extract_final_answer(text: str) -> str:
    """Return, without markup, the tagged or boxed answer, or the text after the last prefix such as "Answer:"."""
    return split_statements(text)[0]


def has_inner_answer_prefix(text: str) -> bool:
    """Return whether a prefix such as "Answer:" follows other text, in a text without a tagged or boxed answer."""
    is_marked = _TAGGED_ANSWER.search(text) or "\\boxed{" in text
    prefix = _ANSWER_PREFIX.search(text)
    return (
        not is_marked and prefix is not None and text[: prefix.start()].strip("* ").lower() not in ("", "the", "final")
    )


def split_statements(text: str) -> list[str]:
    """Split `text` at answer prefixes, and return the parts in reverse order, so that the final answer is first.

    Callers may need the earlier parts, because an explanation after the answer can also contain "the answer is".
    """
    text = strip_reasoning(text).translate(_FULL_WIDTH_TO_ASCII)
    marked_answers = _TAGGED_ANSWER.findall(text) or _JSON_ANSWER.findall(text)
    if marked_answers:
        text = marked_answers[-1]
    text = _extract_last_boxed(text)
    for pattern, replacement in _MARKUP_SUBSTITUTIONS:
        text = pattern.sub(replacement, text)
    return [part.strip().strip("\"'\u201c\u201d") for part in reversed(_ANSWER_PREFIX.split(text))]


def _extract_last_boxed(text: str) -> str:
    """Return the argument of the last LaTeX `boxed` command, or `text` if it has none."""
    _, command, remainder = text.rpartition("\\boxed{")
    if not command:
        return text
    depth = 0
    for index, character in enumerate(remainder):
        if character == "{":
            depth += 1
        elif character == "}":
            if depth == 0:
                return remainder[:index]
            depth -= 1
    return remainder


def normalize_answer(text: str, *, number_words: bool = True, keep_a: bool = False) -> str:
    """Return `text` in lower case, with canonical numbers, and without punctuation and articles.

    If `number_words` is True, the words "zero" to "ten" and "none" become digits. If `keep_a` is True, "a" is a
    letter and not an article.
    """
    text = text if keep_a else _ARTICLE_A.sub("", text)
    # NFKC turns superscripts, subscripts and fractions into digits, which must not join the number before them.
    text = _SUBSCRIPT_OR_FRACTION.sub(" ", _EXPONENT.sub("^", text))
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-")
    text = re.sub(r"(?<=\d),(?=\d{3}\b)|['\u2019$]", "", text)
    # `\w` excludes combining marks, which are the vowels of many scripts. Each is replaced with its code point.
    text = "".join(f" m {ord(char)} " if unicodedata.category(char)[0] == "M" else char for char in text)
    tokens = _TOKEN.findall(_ARTICLE.sub("", text))
    if number_words:
        tokens = [NUMBER_WORD_TO_DIGITS.get(token, token) for token in tokens]
    return " ".join(map(_normalize_number, tokens)) or text.strip()


def _normalize_number(token: str) -> str:
    """Return a signed, decimal or exponent `token` in canonical form, and any other token unchanged."""
    return f"{float(token):.15g}" if NUMBER_PATTERN.fullmatch(token) and not token.isdigit() else token
