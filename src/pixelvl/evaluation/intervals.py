"""95% confidence intervals, widened by the design effect because questions about one image are correlated."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from statistics import NormalDist, fmean, pvariance

_Z_SCORE = NormalDist().inv_cdf(0.975)
_JACKKNIFE_BLOCK_COUNT = 20


def compute_accuracy_interval(scores: Sequence[float], groups: Sequence[Hashable]) -> tuple[float, float]:
    """Return the Wilson interval for the mean of `scores`, at the effective sample size for `groups`."""
    mean = fmean(scores)
    row_count = len(scores) / _compute_design_effect(scores, groups)
    center = mean + _Z_SCORE**2 / (2 * row_count)
    scale = 1 + _Z_SCORE**2 / row_count
    half_width = _Z_SCORE * math.sqrt(mean * (1 - mean) / row_count + _Z_SCORE**2 / (4 * row_count**2))
    return max(0.0, min(mean, (center - half_width) / scale)), min(1.0, max(mean, (center + half_width) / scale))


def compute_difference_interval(differences: Sequence[float], groups: Sequence[Hashable]) -> tuple[float, float]:
    """Return the Agresti-Min interval for the mean of paired `differences`. It adds 0.5 to each of the 4 outcomes."""
    row_count = len(differences) + 2
    mean = sum(differences) / row_count
    mean_square = (sum(difference**2 for difference in differences) + 1) / row_count
    half_width = _Z_SCORE * math.sqrt((mean_square - mean**2) / row_count * _compute_design_effect(differences, groups))
    return max(-1.0, mean - half_width), min(1.0, mean + half_width)


def compute_jackknife_intervals(
    compute_metrics: Callable[[Sequence[int]], dict[str, float]], groups: Sequence[int]
) -> dict[str, list[float]]:
    """Return delete-a-block jackknife intervals for metrics from 0 to 1 that are not means over rows.

    Args:
        compute_metrics: Returns the metrics of the rows with the given indices.
        groups: Each row's group, numbered from 0. Whole groups are assigned to at most 20 blocks.

    Returns:
        The bounds for each metric. With a single group they are 0 and 1.
    """
    from scipy.stats import t as student_t

    estimates, block_count = compute_metrics(range(len(groups))), min(_JACKKNIFE_BLOCK_COUNT, len(set(groups)))
    if block_count < 2:
        return {name: [0.0, 1.0] for name in estimates}
    replicates = [
        compute_metrics([index for index, group in enumerate(groups) if group % block_count != block])
        for block in range(block_count)
    ]
    intervals = {}
    for name, estimate in estimates.items():
        variance = (block_count - 1) * pvariance([replicate[name] for replicate in replicates])
        half_width = float(student_t.ppf(0.975, block_count - 1)) * math.sqrt(variance)
        intervals[name] = [max(0.0, estimate - half_width), min(1.0, estimate + half_width)]
        if variance < 1e-12:  # as for a perfect score. The bounds are then those of a proportion over the groups.
            intervals[name] = list(compute_accuracy_interval([estimate] * len(groups), groups))
    return intervals


def _compute_design_effect(values: Sequence[float], groups: Sequence[Hashable]) -> float:
    """Return the variance of the mean under cluster sampling divided by that under independent sampling, at least 1."""
    mean = fmean(values)
    group_deviations: dict[Hashable, float] = defaultdict(float)
    for value, group in zip(values, groups, strict=True):
        group_deviations[group] += value - mean
    row_sum_of_squares = sum((value - mean) ** 2 for value in values)
    if row_sum_of_squares < 1e-12:  # constant values give no evidence of independence, so each group counts once
        return len(values) / len(group_deviations)
    return max(1.0, sum(deviation**2 for deviation in group_deviations.values()) / row_sum_of_squares)
