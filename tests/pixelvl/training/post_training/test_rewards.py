"""The built-in rewards, on completions whose scores are known."""

import pytest

from pixelvl.data.parsing import RowParser
from pixelvl.loading import load_processor
from pixelvl.models.chat.response_parser import ResponseParser
from pixelvl.tasks import ExtractionTask
from pixelvl.training.grpo.rewards import RewardRow, build_builtin_reward


@pytest.mark.parametrize(
    ("task", "answer", "name", "expected_rewards"),
    [
        (None, "Yes", "yes_no", {"yes.": 1, "No": 0, "green": 0, "<think>No</think> Yes": 1}),
        (None, "A red bus", "exact", {"a red bus.": 1, "a bus": 0}),
        (
            ExtractionTask(schema={"type": "object"}),
            '{"a": "x", "b": "y"}',
            "extraction",
            {'{"b": "y", "a": "x"}': 1, '{"a": "x", "b": "z"}': 0.5, "{": 0},
        ),
    ],
)
def test_default_reward_is_the_task_or_the_selected_scorer(uvu_dir, task, answer, name, expected_rewards):
    processor = load_processor(uvu_dir)
    example = RowParser().parse({"question": "What is it?", "answer": answer})
    reward = build_builtin_reward("task", task, [example], ResponseParser(processor, []))
    completion_ids = [processor.tokenizer.encode(text, add_special_tokens=False) for text in expected_rewards]
    rewards = reward(completion_ids=completion_ids, reward_rows=[RewardRow(example, example, {})] * len(completion_ids))
    assert (reward.__name__, rewards) == (name, list(expected_rewards.values()))
