"""The loss curve."""

from pathlib import Path

from matplotlib.figure import Figure

from remory.training.snapshot import Progress


def plot_losses(progress: Progress, file: Path) -> None:
    figure = Figure(figsize=(4.5 * len(progress.curves), 3.2), layout="constrained")
    for index, (name, curve) in enumerate(progress.curves.items(), 1):
        axes = figure.add_subplot(1, len(progress.curves), index, title=name, xlabel="updates", ylabel="loss")
        axes.plot(range(1, len(curve.losses) + 1), curve.losses, linewidth=0.8, alpha=0.6, label="training")
        axes.plot(list(curve.validation), list(curve.validation.values()), "o-", label="validation")
        axes.legend()
    figure.savefig(file, dpi=110)
