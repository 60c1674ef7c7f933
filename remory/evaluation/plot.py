"""An evaluation at a glance."""

from pathlib import Path
from typing import Any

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
    figure = Figure(figsize=(11, 5), layout="constrained")
    figure.suptitle(f"{results['examples']} examples from {results['tasks']} tasks")
    *panels, last = figure.subplots(2, 3).flat
    colours = ["tab:orange" if name == "memory" else "tab:gray" for name in CONDITIONS]
    for axes, (measure, title) in zip(panels, TITLES.items(), strict=True):
        bars = axes.barh(CONDITIONS, [results[measure][name] for name in CONDITIONS], color=colours)
        axes.bar_label(bars, fmt="%.0f" if measure == "positions" else "%.3f", padding=2)
        axes.set(title=title, ylim=(len(CONDITIONS) - 0.5, -0.5))
        axes.set_xlim(0, 1.3 * max(results[measure].values()) or 1)
    for row, control in enumerate(CONTROLS):
        advantage = results["advantage"][control]
        last.plot(advantage["mean"], row, "o", color="tab:orange")
        if advantage["ci95"]:
            last.hlines(row, *advantage["ci95"], color="tab:orange")
    last.axvline(0, color="black", linewidth=0.8)
    last.set(title="Memory's lead (95%)", yticks=range(len(CONTROLS)), yticklabels=CONTROLS)
    last.set_ylim(len(CONTROLS) - 0.5, -0.5)
    figure.savefig(file, dpi=100)
