"""What each condition keeps as the room grows."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

_TITLES = {"values": "Needed values kept", "lines": "Needed lines kept"}


def plot_rooms(results: dict[str, Any], file: Path) -> None:
    """Draw a panel for values and one for lines, with a curve for each condition."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    sample = f"{results['cuts']} cuts from {results['tasks']} tasks"
    figure.suptitle(f"First compactions at {sample}, with 95% intervals")
    panels = figure.subplots(1, len(_TITLES), sharey=True)
    for axes, measure in zip(panels, _TITLES, strict=True):
        _plot_measure(axes, measure, results["by_room"])
    figure.savefig(file, dpi=100)


def _plot_measure(axes: Axes, measure: str, by_room: dict[str, Any]) -> None:
    rooms = [int(room) for room in by_room]
    tables = list(by_room.values())
    axes.set_xscale("log")
    axes.set_xticks(rooms, [f"{room:,}" for room in rooms])
    axes.minorticks_off()
    axes.set(title=_TITLES[measure], xlabel="Room beyond the prefix, in tokens", ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if not any(row[measure]["of"] for row in tables[0].values()):
        axes.text(0.5, 0.5, "None were needed", ha="center", transform=axes.transAxes)
        return
    for name in tables[0]:
        shares = [table[name][measure] for table in tables]
        (curve,) = axes.plot(rooms, [each["share"] for each in shares], "o-", label=name)
        if shares[0]["ci95"]:
            lows, highs = zip(*(each["ci95"] for each in shares), strict=True)
            axes.fill_between(rooms, lows, highs, color=curve.get_color(), alpha=0.12)
    axes.legend(loc="lower right")
