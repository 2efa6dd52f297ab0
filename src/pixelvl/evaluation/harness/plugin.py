"""The model class that lmms-eval calls."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from lmms_eval.api.instance import Instance
from lmms_eval.api.model import lmms

from pixelvl.data.conversations import Conversation, from_messages, get_parts
from pixelvl.data.row_sizes import read_image_metadata
from pixelvl.evaluation.answer_log import Answer, AnswerLog
from pixelvl.evaluation.evaluated_model import EvaluatedModel, ModelSource
from pixelvl.evaluation.inference_runner import iter_answers
from pixelvl.evaluation.scorers.answer_cleanup import clean_answer
from pixelvl.generation.shared_prefixes import compute_content_key, compute_prefix_key
from pixelvl.tasks.example_text import get_message_text, get_question
from pixelvl.utils.devices import init_process_state
from pixelvl_core.errors import InputError
from pixelvl_core.progress_bars import create_progress_bar

logger = logging.getLogger(__name__)

_DEFAULT_BATCH_SIZE = 8
_DEFAULT_ANSWER_TOKENS = 128
_SAMPLING_OPTIONS = ("temperature", "top_p", "top_k")


class PixelVL(lmms):
    """`lmms-eval --model pixelvl --model_args pretrained=MODEL`, for a UVU, a HaploVL, an adapter or a stock model.

    Args:
        pretrained: A model's or an adapter's location, or a loaded (model, processor).
        batch_size: The most prompts that run at once. "auto" means `max_batch_size`, or 8.
        device: The device of a single process.
        dtype: The weights' dtype.
        do_image_splitting: Whether images are shown in tiles.
        max_new_tokens: Replaces each task's token limit.
        max_batch_size: The batch size for "auto".
        clean_answers: Whether to reduce each answer to the form that the task's scorer expects.
        **loading: Other arguments for `load_for_inference`.

    Attributes:
        answers: The generated answers, by task name and row index.
        log: If set, it stores the answers, and those that it already has are reused.
    """

    is_simple = False

    def __init__(
        self,
        pretrained: ModelSource,
        batch_size: int | str = _DEFAULT_BATCH_SIZE,
        device: str | None = None,
        dtype: str | None = None,
        do_image_splitting: bool | None = None,
        max_new_tokens: int | None = None,
        max_batch_size: int | None = None,
        clean_answers: bool = True,
        **loading: Any,
    ) -> None:
        super().__init__()
        processes = init_process_state(cpu=device == "cpu")
        self.device = device if device and processes.num_processes == 1 else processes.device
        self.evaluated = EvaluatedModel.load(
            pretrained, self.device, dtype=dtype, do_image_splitting=do_image_splitting, **loading
        )
        self.image_sizes: list[tuple[int, int]] = []
        self.batch_size = int(batch_size) if str(batch_size).isdigit() else max_batch_size or _DEFAULT_BATCH_SIZE
        self.max_new_tokens, self.clean_answers = max_new_tokens, clean_answers
        self.answers: dict[tuple[str, int], Answer] = {}
        self.log: AnswerLog | None = None

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """Return the answer to each request, in order."""
        stored_answers = self.log.read_answers() if self.log else {}
        indices_by_options = defaultdict[tuple[Any, ...], list[int]](list)
        for index, request in enumerate(requests):
            indices_by_options[tuple(self._build_options(request.args[2]).items())].append(index)
        texts: dict[int, str] = {}
        for options, indices in indices_by_options.items():
            group_texts = self._answer_requests([requests[index] for index in indices], dict(options), stored_answers)
            texts.update(zip(indices, group_texts, strict=True))
        return [texts[index] for index in range(len(requests))]

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """Raise `InputError`, since only generation is supported."""
        raise InputError("lmms-eval gives a chat model only tasks that generate. Choose a task without `ppl`.")

    def generate_until_multi_round(self, requests: list[Instance]) -> list[str]:
        """Raise `InputError`, since only one round is supported."""
        raise InputError("The pixelvl model runs tasks of one round. Choose another task.")

    def _answer_requests(
        self, requests: Sequence[Instance], options: dict[str, Any], answers: dict[str, Answer]
    ) -> list[str]:
        """Answer requests that have the same `options`. `answers` supplies earlier answers, and gets the new ones."""
        keys_and_questions: list[tuple[str, str]] = []
        submitted_keys: list[str] = []

        def iterate_new_prompts() -> Iterator[Conversation]:
            known_keys = set(answers)
            for index, request in enumerate(create_progress_bar(requests, "Answering", disable=self.rank > 0)):
                prompt = self._read_prompt(request)
                self.image_sizes += [read_image_metadata(part["image"]).size for part in get_parts(prompt)]
                # A repeated request that samples needs an answer of its own.
                sample_id = f"{request.doc_id} {index}" if options["do_sample"] else ""
                texts = [get_message_text(message) for message in prompt]
                key = compute_content_key([compute_prefix_key(prompt), texts, repr(options), sample_id])
                keys_and_questions.append((key, get_question(prompt)))
                if key not in known_keys:
                    known_keys.add(key)
                    submitted_keys.append(key)
                    yield prompt

        for index, answer in iter_answers(self.evaluated, iterate_new_prompts(), batch_size=self.batch_size, **options):
            answers[submitted_keys[index]] = answer
            if self.log:
                self.log.append_answer(submitted_keys[index], answer)
        return [
            self._finalize_answer(answers[key], question, request)
            for (key, question), request in zip(keys_and_questions, requests, strict=True)
        ]

    def _finalize_answer(self, answer: Answer, question: str, request: Instance) -> str:
        """Record `answer`, and return the text for the task's scorer."""
        _, _, generation_kwargs, row_index, task_name, _ = request.args
        self.answers[task_name, row_index] = answer
        if "error" in answer:
            logger.warning("%s, row %d gets no answer: %s", task_name, row_index + 1, answer["error"])
        text = _truncate_at_stop(answer.get("prediction", ""), generation_kwargs.get("until") or [])
        return clean_answer(text, question) if self.clean_answers else text

    def _read_prompt(self, request: Instance) -> Conversation:
        _, to_messages, _, row_index, task_name, split = request.args
        try:
            return from_messages(to_messages(self.task_dict[task_name][split][row_index]))
        except InputError as error:
            raise InputError(f"{task_name}, row {row_index + 1}: {error}") from error

    def _build_options(self, generation_kwargs: dict[str, Any]) -> dict[str, Any]:
        do_sample = bool(generation_kwargs.get("do_sample", True) and generation_kwargs.get("temperature"))
        sampling_names = [name for name in _SAMPLING_OPTIONS if do_sample and generation_kwargs.get(name) is not None]
        return {
            "max_new_tokens": self.max_new_tokens,
            "answer_tokens": generation_kwargs.get("max_new_tokens") or _DEFAULT_ANSWER_TOKENS,
            "num_beams": generation_kwargs.get("num_beams") or 1,
            "do_sample": do_sample,
            **{name: generation_kwargs[name] for name in sampling_names},
        }


def _truncate_at_stop(text: str, stops: str | Sequence[str]) -> str:
    """A blank line, which lmms-eval adds to every task's stops, is ignored: the answer may follow an explanation."""
    for stop in [stops] if isinstance(stops, str) else stops:
        if stop not in ("", "\n\n"):
            text = text.partition(stop)[0]
    return text
