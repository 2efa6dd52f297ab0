"""The plot of a run's losses and gradient angles."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_UNPLOTTED_METRICS = ("train_loss", "frequency_loss", "anchor_loss")
_REWARD_METRICS = ("rewards/accuracies", "reward")  # of DPO and GRPO


def plot_history(history: list[dict[str, float]], file: Path) -> None:
    """Plot each loss term with its held-out values, and the gradient angles if they were logged.

    Args:
        history: The trainer's `log_history`.
        file: The image file to write.
    """
    names = list(dict.fromkeys(name.removeprefix("eval_") for entry in history for name in entry))
    terms = [name for name in names if name.endswith(("_loss", "drift")) and name not in _UNPLOTTED_METRICS]
    terms = (terms or ["loss"]) + [name for name in _REWARD_METRICS if name in names]
    panels = {name: {"training": name, "held out": f"eval_{name}"} for name in terms}
    if "image_loss" in panels:
        panels["image_loss"]["code frequency baseline"] = "frequency_loss"
    if angles := {name.removeprefix("angle_"): name for name in names if name.startswith("angle_")}:
        panels["text-image gradient angle (degrees)"] = angles
    figure = Figure(figsize=(4.5 * len(panels), 3.5), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for label, name in curves.items():
            if points := [(entry["step"], entry[name]) for entry in history if name in entry]:
                axes.plot(*zip(*points, strict=True), marker="." if len(points) < 50 else "", label=label)
        if curves is angles:
            axes.axhline(90, color="grey", linestyle=":")
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
    figure.savefig(file, dpi=110)
