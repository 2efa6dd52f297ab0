"""Replaces the model of `eval` and `predict` with a function from a prompt to its answer."""

import json

import tiny
from pixelvl.data.messages import get_parts
from pixelvl.engine.request import Completion
from pixelvl.evaluation import inference_runner
from pixelvl.tasks.example_text import get_question


def script_answers(monkeypatch, answers):
    """`answers` maps a question's first line or an image's name to a text, or is a function of (prompt, grammar)."""

    def look_up_answer(prompt, grammar):
        names = [part["image"].name for part in get_parts(prompt)]
        return next(answers[key] for key in [get_question(prompt).partition("\n")[0], *names] if key in answers)

    def iter_responses(model, processor, conversations, **options):
        get_answer = answers if callable(answers) else look_up_answer
        for index, (prompt, overrides) in enumerate(conversations):
            yield index, Completion(get_answer(prompt, (options | overrides).get("grammar")))

    monkeypatch.setattr(inference_runner, "iter_responses", iter_responses)


def interrupt_after(monkeypatch, answer_count):
    """Raise `KeyboardInterrupt` once, after `answer_count` answers. Return the list of all answers that were kept."""
    real_iter_responses, kept_responses, interruptions = inference_runner.iter_responses, [], []

    def iter_responses(*args, **options):
        for result in real_iter_responses(*args, **options):
            if len(kept_responses) == answer_count and not interruptions:
                interruptions.append(result)
                raise KeyboardInterrupt
            kept_responses.append(result)
            yield result

    monkeypatch.setattr(inference_runner, "iter_responses", iter_responses)
    return kept_responses


def write_image_rows(file, rows, image_size=(200, 100)):
    """Write `rows` as JSONL, each with its own image `INDEX.png`."""
    for index in range(len(rows)):
        tiny.create_image(*image_size, index).save(file.parent / f"{index}.png")
    file.write_text("".join(json.dumps({"image": f"{index}.png"} | row) + "\n" for index, row in enumerate(rows)))
    return file
