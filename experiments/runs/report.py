"""A comparison as one HTML file that loads nothing else."""

import io
from collections.abc import Callable, Sequence

from django.template.loader import render_to_string
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.runs import comparison
from experiments.runs.comparison import Column
from experiments.runs.figures import Timeline, engine_seconds, segments_of

_MOST_POINTS = 2000


def render_report(columns: Sequence[Column]) -> str:
    setting, corpus, *warnings = comparison.heading(columns)
    head, *rows = comparison.table(columns)
    plots = (_throughput, _progress, _latency, _concurrency)
    context = {
        "engine": columns[0].run.engine_label,
        "setting": setting,
        "corpus": corpus,
        "warnings": warnings + comparison.notes(columns),
        "head": head,
        "rows": rows,
        "plots": [_svg(plot, columns) for plot in plots],
        "columns": columns,
    }
    return render_to_string("experiments/report.html", context)


def _svg(plot: Callable[[Axes, Sequence[Column]], str], columns: Sequence[Column]) -> str:
    figure = Figure(figsize=(5.6, 3.3), layout="constrained")
    axes = figure.subplots()
    title = plot(axes, columns)
    # A plot that is copied elsewhere still says what it is.
    axes.set_title(title + " (simulated)" * columns[0].run.is_simulated, loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", metadata=no_metadata)
    return "<svg" + text.getvalue().partition("<svg")[2]


def _throughput(axes: Axes, columns: Sequence[Column]) -> str:
    speeds = [column.figures.output_tokens_per_second for column in columns]
    colours = [f"C{index}" for index in range(len(columns))]
    bars = axes.barh([column.run.name for column in columns], speeds, color=colours, height=0.6)
    axes.bar_label(bars, [f"{speed:,.1f}" for speed in speeds], padding=3)
    axes.invert_yaxis()
    axes.set(xlabel="Output tokens a second", xlim=(0, max(speeds) * 1.2))
    return "Throughput"


def _progress(axes: Axes, columns: Sequence[Column]) -> str:
    for column in columns:
        timeline = Timeline(segments_of(column.run.recording))
        moments = [0.0, *sorted(timeline.at(t.settled) for t in column.run.recording.timings)]
        _steps(axes, list(zip(moments, range(len(moments)), strict=True)), label=column.run.name)
    axes.set(xlabel="Seconds", ylabel="Requests answered", xlim=(0, None), ylim=(0, None))
    return "Progress"


def _latency(axes: Axes, columns: Sequence[Column]) -> str:
    for column in columns:
        seconds = engine_seconds(column.run.recording.timings)
        shares = [(value, 100 * rank / len(seconds)) for rank, value in enumerate(seconds, 1)]
        _steps(axes, [(seconds[0], 0), *shares], label=column.run.name)
    axes.set(xlabel="Seconds", ylabel="% of requests", xlim=(0, None), ylim=(0, 102))
    return "Latency in the engine"


def _concurrency(axes: Axes, columns: Sequence[Column]) -> str:
    for index, column in enumerate(columns):
        segments = segments_of(column.run.recording)
        timeline = Timeline(segments)
        for segment in segments:
            steps = segment.in_engine()
            shift = timeline.at(segment.span[0]) - steps[0][0]
            # A slot is empty for an instant between two requests, which would only blur the line.
            width = timeline.seconds / 500
            points = _plateaus([(moment + shift, count) for moment, count in steps], width)
            label = column.run.name if segment is segments[0] else None
            _steps(axes, points, label=label, colour=f"C{index}")
    axes.set(xlabel="Seconds", ylabel="Requests", xlim=(0, None), ylim=(0, None))
    return "Requests in each engine"


def _plateaus(steps: Sequence[tuple[float, int]], width: float) -> list[tuple[float, int]]:
    """Downsample a step plot to the highest count in each interval of that width."""
    points = [(steps[0][0], 0), steps[0]]
    for moment, count in steps[1:]:
        if moment - points[-1][0] < width:
            points[-1] = (points[-1][0], max(count, points[-1][1]))
        else:
            points.append((moment, count))
    return [*points, steps[-1]]


def _steps(
    axes: Axes, points: Sequence[tuple[float, float]], label: str | None, colour: str | None = None
) -> None:
    kept = [*points[:: len(points) // _MOST_POINTS + 1], points[-1]]
    xs, ys = [x for x, _ in kept], [y for _, y in kept]
    axes.step(xs, ys, where="post", label=label, color=colour, linewidth=1.3)
