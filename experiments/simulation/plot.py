"""Plots each policy's share of jobs on time, and the promises kept, at each load."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from experiments.simulation.comparison import PolicyResults, on_time
from experiments.simulation.service import Policy

_LOOKS = {
    Policy.FIFO: ("FIFO", "#b0b0b0"),
    Policy.FAIR: ("Plain fairness", "#e69f00"),
    Policy.INFERENCEFLOW: ("InferenceFlow", "#0072b2"),
    Policy.CLAIRVOYANT: ("Clairvoyant", "#009e73"),
}


def draw(by_load: Mapping[float, PolicyResults], path: Path, *, title: str) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    jobs, promises = figure.subplots(1, 2, width_ratios=[3, 2])
    figure.suptitle(title)
    shares = {
        look: [on_time(comparison.runs[policy]) for comparison in by_load.values()]
        for policy, look in _LOOKS.items()
    }
    _bars(jobs, "Jobs on time, of all offered", list(by_load), shares)
    figures = [comparison.figures() for comparison in by_load.values()]
    shares = {
        ("Kept", "#0072b2"): [each["strict_met"] for each in figures],
        ("Tokens accepted, against the clairvoyant", "#56b4e9"): [
            each["accepted_vs_clairvoyant"] for each in figures
        ],
    }
    _bars(promises, "InferenceFlow's promises", list(by_load), shares)
    figure.savefig(path, dpi=110)


def _bars(
    axes: Axes, title: str, loads: list[float], shares: Mapping[tuple[str, str], list[float | None]]
) -> None:
    width = 0.8 / len(shares)
    for index, ((label, colour), values) in enumerate(shares.items()):
        places = [place + width * (index + 0.5) - 0.4 for place in range(len(loads))]
        bars = axes.bar(places, [value or 0 for value in values], width, label=label, color=colour)
        labels = ["none" if value is None else f"{100 * value:.3g}" for value in values]
        axes.bar_label(bars, labels, fontsize=8)
    axes.set_title(title, fontsize=11)
    axes.set_xticks(range(len(loads)), [f"load {load:g}" for load in loads])
    axes.set_ylim(0, max(1.08, axes.get_ylim()[1]))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.08), ncols=4, frameon=False, fontsize=9)
