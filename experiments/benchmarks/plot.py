"""Plots every run of the engine benchmark, in the order in which it ran."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from experiments.benchmarks.engine import Comparison
from workers.messages import machine_of


def draw(comparisons: Mapping[str, Comparison], path: Path) -> None:
    figure = Figure(figsize=(max(10, 3 * len(comparisons)), 3.6), layout="constrained")
    panels = figure.subplots(1, len(comparisons), sharey=True, squeeze=False)[0]
    for axes, (name, found) in zip(panels, comparisons.items(), strict=True):
        sides = 3 if found.llm_seconds else 2
        for first, label, colour, seconds in (
            (0, "vLLM's run-batch", "#b0b0b0", found.baseline_seconds),
            (1, "InferenceFlow", "#0072b2", found.our_seconds),
            (2, "vLLM's LLM class", "#606060", found.llm_seconds),
        )[:sides]:
            places = range(first, sides * len(seconds), sides)
            axes.bar_label(axes.bar(places, seconds, color=colour, label=label), fmt="%.3g")
        axes.set_title(f"{name}: {found.ratio:.2f}x", fontsize=11)
        axes.set_xticks([])
        axes.margins(y=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Seconds for the same file")
    figure.suptitle(f"Runs in their order, on {machine_of(found.hardware)}")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=110)
