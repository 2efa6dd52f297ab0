"""Reads a row's question, answer and annotation into messages."""

from collections import Counter
from typing import Any

from pixelvl.data import examples
from pixelvl.data.annotations import parse_alternatives, parse_detections, parse_labels, parse_record, unwrap_donut
from pixelvl.data.cells import format_value, is_embedded, parse_container, to_list, to_text
from pixelvl.data.choices import format_choices, parse_choices, resolve_letter
from pixelvl.data.columns import Columns
from pixelvl.data.examples import Annotation, JsonRecord, Preference
from pixelvl.data.media import MediaFinder, read_image_size
from pixelvl.data.messages import Message, build_text_part, is_message_list, is_part_list, wrap_content
from pixelvl.data.parsing.row_fields import RowFields
from pixelvl.data.schemas import TARGET_ROLES
from pixelvl.data.unread_fields import build_unread_error
from pixelvl.models.messages import REASONING_FIELD
from pixelvl_core.errors import InputError


class MessageReader:
    """Builds one row's messages. `read_messages` also sets the attributes.

    Args:
        fields: The row.
        finder: Resolves the path of an image whose size is needed for its boxes.
        columns: The user's roles for columns.
        prompt: The question of a row that has none.
        needs_answer: Whether an invalid answer is an error. If False, it is omitted.

    Attributes:
        schema_name: The schema that the summary shows.
        annotation: The structure of the answer, or None for free text.
        references: All the acceptable answers, if the row lists alternatives.
        has_question: Whether the question comes from the row.
    """

    def __init__(
        self, fields: RowFields, finder: MediaFinder, columns: Columns, prompt: str | None, needs_answer: bool
    ) -> None:
        self.fields, self.finder, self.columns = fields, finder, columns
        self.prompt, self.needs_answer = prompt, needs_answer
        self.schema, self.values, self.message_parser = fields.schema, fields.values, fields.message_parser
        self.schema_name = "chat"
        self.annotation: Annotation | None = None
        self.references: list[str] = []
        self.has_question = True

    def read_messages(self) -> list[Message]:
        """Return the row's messages, whose media is not yet inserted."""
        values = self.values
        donut_values = unwrap_donut(values["answer"]) if self.schema.fields.get("answer") == "ground_truth" else None
        if donut_values and "question" not in values:
            del values["answer"]
            values |= donut_values
            self.references = parse_alternatives(values.get("references", []))
        if "messages" in values:
            messages = self.message_parser.parse_messages(values["messages"])
            self.references = parse_alternatives(values.get("answers", []))
            if "detections" in values:
                self.schema_name, self.annotation = "detection", self._parse_detections()
            if "chosen" in values:
                messages = _mask_answers(messages) + self._read_completion(values["chosen"])
        else:
            messages = self._read_question_and_answer()
        if "rejected" in values:
            messages = self._read_preference(messages)
        is_answered = bool(messages) and messages[-1]["role"] == "assistant"
        if "reasoning" in values and "reasoning" not in self.columns.ignored and is_answered:
            messages[-1][REASONING_FIELD] = build_text_part("\n".join(map(str, to_list(values["reasoning"]))))["text"]
        if "system" in values:
            messages.insert(0, self.message_parser.build_message("system", values["system"]))
            if isinstance(self.annotation, Preference):
                self.annotation = Preference(self.annotation.prompt_length + 1, self.annotation.rejected)
        return messages

    def _read_question_and_answer(self) -> list[Message]:
        choices = self._read_choices()
        self.has_question = "question" in self.values
        try:
            completion, default_prompt = self._read_answer(choices)
            for message in completion:
                wrap_content(message)  # which validates the text
        except InputError:
            if self.needs_answer:
                raise
            completion, default_prompt = [], None  # a prediction does not use the answer
        if completion and completion[0]["role"] != "assistant":  # a whole conversation, as in TRL's implicit prompts
            self.has_question = True
            return completion
        if self.has_question:
            return self._read_history() + self._read_question(choices) + completion
        if not self.fields.media:
            if self.schema.null_targets and not completion:
                raise InputError(f"The field {self.schema.null_targets[0]!r} is empty. Fill it in, or remove the row.")
            raise InputError(
                f"The row has no question, and no image or video, among the fields {self.fields.format_names()}. "
                "Name them with --columns image=NAME question=NAME answer=NAME."
            )
        prompt = self.prompt
        if not prompt and default_prompt:
            prompt = default_prompt.format(media_type="image" if "image" in self.fields.media else "video")
        if not prompt and completion and self.needs_answer:
            raise InputError("The row has an answer but no question. Add --prompt, or --columns question=NAME.")
        return [{"role": "user", "content": prompt or []}, *completion]

    def _read_choices(self) -> dict[str, str]:
        if "choices" in self.values:
            return parse_choices(self.values["choices"])
        options = {}
        for label, name in self.schema.option_fields.items():
            if is_embedded(self.fields.row[name]):
                raise build_unread_error(name, self.fields.row[name])
            if self.fields.row[name] != "nan":  # VLMEvalKit's files store a missing option as pandas prints it
                options[label] = self.fields.row[name]
                self.fields.read.append(("choices", name))
        return parse_choices(options) if options else {}

    def _read_history(self) -> list[Message]:
        pairs = to_list(self.values.get("history", []))
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise InputError(f"Cannot read the history {format_value(pairs)}. Give [question, answer] pairs.")
        build_message = self.message_parser.build_message
        return [build_message(*turn) for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True)]

    def _read_question(self, choices: dict[str, str]) -> list[Message]:
        question = self.values["question"]
        is_chat = is_message_list(question)
        if is_chat or is_part_list(question):
            # These roles extend a question that is text.
            self.fields.metadata |= {
                name: self.fields.row[name] for role, name in self.fields.read if role in ("choices", "hint", "input")
            }
            if is_chat:
                return _mask_answers(self.message_parser.parse_messages(question))
            return [self.message_parser.build_message("user", question)]
        question, hint = to_text(question), to_text(self.values.get("hint", ""))
        lines = [question] if hint.strip() in ("", "nan") else [hint, question]
        if "input" in self.values:
            lines.append(to_text(self.values["input"]))
        return [{"role": "user", "content": "\n".join(lines + format_choices(question, choices))}]

    def _read_answer(self, choices: dict[str, str]) -> tuple[list[Message], str | None]:
        """Return the answer's messages, and the default prompt for its type."""
        role = next((role for role in (*TARGET_ROLES, "detections") if role in self.values), None)
        self.schema_name = "question and answer"
        if role is None:
            self.schema_name = "prompt only" if self.has_question or self.prompt else "unlabelled"
            return [], None
        answer, default_prompt = self.values[role], None
        if choices:
            self.schema_name, answer = "multiple choice", resolve_letter(answer, role, choices)
        elif role == "answer_index":
            raise InputError("The answer is an index, and the row has no choices. Add --columns choices=NAME.")
        elif role == "detections":
            detections = self.annotation = self._parse_detections()
            self.schema_name, answer, default_prompt = "detection", detections.to_text(), examples.DETECTION_PROMPT
        elif role == "label":
            labels = self.annotation = parse_labels(answer)
            self.schema_name, answer = "classification", labels.to_text()
            default_prompt = examples.MULTI_LABEL_PROMPT if labels.is_multi_label else examples.CLASSIFICATION_PROMPT
        elif role in ("caption", "captions"):
            self.schema_name, answer, default_prompt = "caption", self._read_caption(role), examples.CAPTION_PROMPT
        elif role == "answers":
            self.references = parse_alternatives(answer)
            answer = Counter(self.references or [""]).most_common(1)[0][0]
        elif (
            role == "chosen"
            or self.schema.fields.get(role) == "completion"
            or is_message_list(self.values.get("question"))
        ):
            if answer == [] and is_message_list(self.values.get("question")):
                raise InputError(f"The field {self.schema.fields[role]!r} is empty. Add the answer, or remove the row.")
            if role == "chosen" or is_message_list(answer):
                return self._read_completion(answer), examples.CAPTION_PROMPT
        if role in ("answer", "answer_text", "answer_letter") and not choices:
            answer = _decode_dataset_answer(answer, self.schema.dataset)
            self.annotation = parse_record(answer)
            if isinstance(self.annotation, JsonRecord) and not self.has_question:
                self.schema_name, default_prompt = "JSON record", examples.EXTRACTION_PROMPT
        return [{"role": "assistant", "content": to_text(answer)}], default_prompt

    def _read_completion(self, value: Any) -> list[Message]:
        if is_message_list(value):
            return self.message_parser.parse_messages(value)
        return [{"role": "assistant", "content": to_text(value)}]

    def _read_caption(self, role: str) -> str:
        value, name = self.values[role], self.schema.fields[role]
        if role == "caption" and isinstance(value, list) and len(value) > 1:
            raise InputError(
                f"The field {name!r} is a list, which is ambiguous. Add --columns captions={name} to train on its "
                f"first item, or answer={name} to train on it as JSON."
            )
        self.references = (
            parse_alternatives(value) if role == "captions" or isinstance(value, list) else [to_text(value)]
        )
        return self.references[0] if self.references else ""

    def _parse_detections(self) -> examples.Detections:
        def get_image_size() -> tuple[float, float]:
            """The row's size takes precedence, because the image may have been resized since it was annotated."""
            size = (self.fields.row.get("width"), self.fields.row.get("height"))
            if all(isinstance(side, int | float) and side > 0 for side in size):
                return self.fields.row["width"], self.fields.row["height"]
            if len(self.fields.media.get("image", [])) != 1:
                raise InputError("Boxes in pixels need exactly one image in `image`, or a `width` and a `height`.")
            return read_image_size(self.finder.locate(self.fields.media["image"][0]))

        self.fields.read += [
            ("size", name) for name in ("width", "height") if self.fields.metadata.pop(name, None) is not None
        ]
        return parse_detections(self.values["detections"], get_image_size)

    def _read_preference(self, messages: list[Message]) -> list[Message]:
        """Store the rejected continuation, and return the prompt followed by the chosen one."""
        if not messages or messages[-1]["role"] != "assistant":
            raise InputError("The row has a rejected answer but no chosen one. Add --columns chosen=NAME.")
        rejected = self._read_completion(self.values["rejected"])
        prompt_length = max((index + 1 for index, turn in enumerate(messages) if turn["role"] == "user"), default=0)
        if rejected[0]["role"] != "assistant":  # it repeats the prompt
            if rejected[:prompt_length] != messages[:prompt_length] or len(rejected) == prompt_length:
                raise InputError("The chosen and the rejected conversation have different prompts. Make them equal.")
            rejected = rejected[prompt_length:]
        self.schema_name = "preference"
        self.annotation = Preference(prompt_length, [wrap_content(message) for message in rejected])
        return _mask_answers(messages[:prompt_length]) + messages[prompt_length:]


def _decode_dataset_answer(answer: Any, dataset: str | None) -> Any:
    if dataset == "HallusionBench":
        return {"0": "No", "1": "Yes"}.get(str(answer), answer)
    if dataset == "ChartQA":  # the copy on the Hub wraps each label in a list
        items = parse_container(answer)
        if isinstance(items, list) and len(items) == 1 and isinstance(items[0], str):
            return items[0]
    return answer


def _mask_answers(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]
