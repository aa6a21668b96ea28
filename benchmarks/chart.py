"""Draws the results of compare.py and sweep.py as one chart with two panels."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MultipleLocator, PercentFormatter

ATTND_COLOR = "#0b62c4"
TEXT_COLOR = "#1f2328"
NOTE_COLOR = "#59636e"
GRID_COLOR = "#d8dee4"
# Each baseline has its own color and marker, so the chart is also readable in grayscale.
BASELINE_STYLES = {
    "OpenVINO": ("#d9730d", "s"),
    "PyTorch": ("#1a7f5a", "D"),
    "llama.cpp": ("#8250df", "^"),
}
RC_PARAMS = {
    "font.size": 9,
    "text.color": TEXT_COLOR,
    # These keep the SVG's text as text, and the file identical between runs on the same results.
    "svg.fonttype": "none",
    "svg.hashsalt": "attnd",
}


def format_axes(axes: Axes, title: str, x_label: str, row_names: list[str]) -> None:
    """Sets up one row per name, from the top, and a percentage axis with a dashed line at 50%."""
    axes.set_title(title, loc="left", fontweight="bold", pad=24)
    axes.set_xlabel(x_label)
    axes.set_xlim(0, max(1, axes.dataLim.x1) + 0.02)
    axes.xaxis.set_major_locator(MultipleLocator(0.25))
    axes.xaxis.set_major_formatter(PercentFormatter(xmax=1))
    axes.set_yticks(range(len(row_names)), row_names)
    axes.set_ylim(len(row_names) - 0.5, -0.5)
    axes.tick_params(length=0)
    axes.set_frame_on(False)
    axes.set_axisbelow(True)
    axes.grid(axis="x", color=GRID_COLOR)
    axes.axvline(0.5, color=NOTE_COLOR, linestyle="--", linewidth=0.8, zorder=1)


def add_legend(axes: Axes) -> None:
    """Puts the legend in one row between the title and the plot."""
    axes.legend(
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=3,
        frameon=False,
        borderaxespad=0,
        handletextpad=0.5,
    )


def draw_baselines(axes: Axes, results: dict[str, Any]) -> None:
    """Plots each baseline's speed on each workload, over a bar that marks attnd's speed."""
    rows = [row for row in results["rows"] if row["peers"]]
    axes.barh(range(len(rows)), 1, height=0.55, color=ATTND_COLOR, alpha=0.15)
    for baseline_index, (name, (color, marker)) in enumerate(BASELINE_STYLES.items()):
        y_offset = 0.15 * (baseline_index - 1)  # Keeps markers at the same speed from overlapping.
        relative_speeds = {
            row_index + y_offset: row["ms"] / row["peers"][name]["ms"]
            for row_index, row in enumerate(rows)
            if name in row["peers"]
        }
        axes.scatter(
            list(relative_speeds.values()),
            list(relative_speeds),
            color=color,
            marker=marker,
            edgecolors="white",
            linewidths=0.7,
            label=name,
            zorder=2,
        )
    workloads = [row["workload"] for row in rows]
    format_axes(axes, "Baseline libraries", "Speed relative to attnd", workloads)
    add_legend(axes)


def draw_sweep(axes: Axes, results: dict[str, Any]) -> None:
    """Plots each workload's fraction of the roofline, capped at 100%, and the medians."""
    rows, interfaces = results["rows"], list(results["floors"])
    dot_xs: list[float] = []
    dot_ys: list[float] = []
    medians: dict[int, float] = {}
    for interface_index, name in enumerate(interfaces):
        fractions = [min(1, row["of_roof"][name]) for row in rows if name in row["of_roof"]]
        dot_xs += fractions
        # A deterministic vertical jitter of up to a quarter of a row separates the dots.
        dot_ys += [interface_index + (i * 7 % 25 - 12) / 50 for i in range(len(fractions))]
        if fractions:
            medians[interface_index] = statistics.median(fractions)
    axes.scatter(dot_xs, dot_ys, s=14, color=ATTND_COLOR, alpha=0.6, lw=0, label="One workload")
    axes.vlines(
        list(medians.values()),
        [y - 0.36 for y in medians],
        [y + 0.36 for y in medians],
        color=TEXT_COLOR,
        linewidth=2,
        label="Median",
    )
    title = f"{len(rows)} untuned workloads, by interface"
    format_axes(axes, title, "Speed relative to the roofline", interfaces)
    add_legend(axes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the results of compare.py")
    parser.add_argument("sweep", type=Path, help="the results of sweep.py")
    parser.add_argument("output", type=Path, help="the image to write: .svg or .png")
    args = parser.parse_args()
    for path, task in ((args.peers, "bench"), (args.sweep, "bench-sweep")):
        if not path.exists():
            parser.error(f"{path} is missing; `./run {task}` writes it")
    baseline_results = json.loads(args.peers.read_text())
    with rc_context(RC_PARAMS):
        figure = Figure(figsize=(9.2, 4.6), layout="constrained")
        baseline_axes, sweep_axes = figure.subplots(1, 2)
        draw_baselines(baseline_axes, baseline_results)
        draw_sweep(sweep_axes, json.loads(args.sweep.read_text()))
        versions = "; ".join(baseline_results["versions"])
        figure.supxlabel(versions, x=0.01, ha="left", color=NOTE_COLOR, fontsize="medium")
        figure.savefig(args.output, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
