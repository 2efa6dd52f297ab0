"""The reward of the GRPO speed benchmark, which PixelVL and stock TRL both call."""


def score_word_overlap(completions: list[list[dict]], answer: list[str], **kwargs: object) -> list[float]:
    """Return the fraction of each reference's words that its completion contains."""
    rewards = []
    for messages, reference in zip(completions, answer, strict=True):
        expected_words = set(reference.lower().split())
        rewards.append(len(expected_words & set(messages[0]["content"].lower().split())) / len(expected_words))
    return rewards
