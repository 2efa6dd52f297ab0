"""Callbacks that keep a GRPO run resumable, and that report one which cannot learn."""

import logging
from statistics import fmean

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

logger = logging.getLogger(__name__)

_WINDOW_ENTRIES = 5
_EQUAL_REWARDS_METRIC = "frac_reward_zero_std"


class DeferCheckpointCallback(TrainerCallback):
    """Delays a checkpoint until the sampled completions are used up, since it does not store them.

    Args:
        period_steps: The number of optimizer steps that train on one generation batch.
    """

    def __init__(self, period_steps: int) -> None:
        self.period_steps, self.is_pending = period_steps, False

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        is_due = self.is_pending or control.should_save
        can_save = state.global_step % self.period_steps == 0 or control.should_training_stop
        control.should_save, self.is_pending = is_due and can_save, is_due and not can_save


class EqualRewardsCallback(TrainerCallback):
    """Warns once if most groups of the last logging steps have equal rewards, which give no gradient."""

    def __init__(self) -> None:
        self.has_warned = False

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: object, **kwargs: object) -> None:
        self._check_history(state, _WINDOW_ENTRIES)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, *_: object, **kwargs: object) -> None:
        self._check_history(state, 1)

    def _check_history(self, state: TrainerState, min_entry_count: int) -> None:
        entries = [entry for entry in state.log_history if _EQUAL_REWARDS_METRIC in entry][-_WINDOW_ENTRIES:]
        if self.has_warned or len(entries) < min_entry_count or not state.is_world_process_zero:
            return
        if (equal_fraction := fmean(entry[_EQUAL_REWARDS_METRIC] for entry in entries)) <= 0.5:
            return
        self.has_warned = True
        advice = (
            "If the reward is low, run `train lora` first or give partial credit. If it is high, use harder rows. "
            "A higher --temperature or --num_generations varies the samples."
        )
        if fmean(entry["completions/clipped_ratio"] for entry in entries) > 0.5:
            advice = f"Most completions are truncated, so raise --max_completion_length. {advice}"
        logger.warning(
            "%.0f%% of the groups have equal rewards for all completions, and give no gradient. "
            "The mean reward is %.3g. %s",
            100 * equal_fraction,
            fmean(entry["reward"] or 0 for entry in entries),
            advice,
        )
