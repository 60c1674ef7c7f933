"""An evaluation at a glance."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from remory.evaluation.conditions import CONDITIONS, CONTROLS

TITLES = {
    "kl": "Reverse KL",
    "forward_kl": "Forward KL",
    "nll": "NLL",
    "top1": "Top-1 agreement",
    "positions": "Positions",
}


def plot_results(results: dict[str, Any], file: Path) -> None:
    """Draw a panel for each measure, and one for the memory's lead over each control."""
    figure = Figure(figsize=(11, 5), layout="constrained")
    figure.suptitle(f"{results['examples']} examples from {results['tasks']} tasks")
    *panels, last_panel = figure.subplots(2, 3).flat
    for axes, measure in zip(panels, TITLES, strict=True):
        _plot_measure(axes, measure, results[measure])
    _plot_leads(last_panel, results["advantage"])
    figure.savefig(file, dpi=100)


def _plot_measure(axes: Axes, measure: str, values: dict[str, float]) -> None:
    colours = ["tab:orange" if name == "memory" else "tab:gray" for name in CONDITIONS]
    bars = axes.barh(CONDITIONS, [values[name] for name in CONDITIONS], color=colours)
    axes.bar_label(bars, fmt="%.0f" if measure == "positions" else "%.3f", padding=2)
    axes.set(title=TITLES[measure], ylim=(len(CONDITIONS) - 0.5, -0.5))
    axes.set_xlim(0, 1.3 * max(values.values()) or 1)


def _plot_leads(axes: Axes, leads: dict[str, Any]) -> None:
    for row, control in enumerate(CONTROLS):
        lead = leads[control]
        axes.plot(lead["mean"], row, "o", color="tab:orange")
        if lead["ci95"]:
            low, high = lead["ci95"]
            axes.hlines(row, low, high, color="tab:orange")
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set(title="Memory's lead (95%)", yticks=range(len(CONTROLS)), yticklabels=CONTROLS)
    axes.set_ylim(len(CONTROLS) - 0.5, -0.5)
