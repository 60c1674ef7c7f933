"""The agent measure as four panels of bars."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

_TITLES = {
    "success": "Tasks solved",
    "repeated_calls": "Repeated calls",
    "repeated_errors": "Repeated errors",
    "total_tokens": "Tokens, with the compaction's",
}
_OURS = ("text", "text_with_tools", "memory")


def plot_conditions(results: dict[str, Any], file: Path) -> None:
    conditions = results["conditions"]
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    # A model's name may hold dollar signs, which would be read as mathematics.
    title = f"{results['model']}: means over {results['tasks']} tasks, with 95% intervals"
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(1, len(_TITLES), sharey=True)
    colours = ["tab:blue" if name in _OURS else "darkgray" for name in conditions]
    for axes, (measure, heading) in zip(panels, _TITLES.items(), strict=True):
        axes.barh(list(conditions), [row[measure] for row in conditions.values()], color=colours)
        for place, row in enumerate(conditions.values()):
            axes.hlines(place, *row["ci95"][measure], color="black")
        axes.set_title(heading)
        axes.set_xlim(left=0)
    panels[0].invert_yaxis()
    panels[0].set_xlim(0, 1)
    panels[0].xaxis.set_major_formatter(PercentFormatter(1))
    figure.savefig(file, dpi=100)
