"""curves.png: a run's losses and validation scores, by epoch."""

from statistics import fmean
from typing import List, Sequence, Tuple

from allennlp.training.util import get_train_and_validation_metrics

from allennlp_t5heads.files import new_file
from allennlp_t5heads.training.run_folder import RunFolder

_POINTS_PER_EPOCH = 50


def draw_curves(run: RunFolder, step_losses: Sequence[Sequence[float]]) -> None:
    """`step_losses` holds a list for each epoch so far."""
    from matplotlib.figure import Figure  # slow to import
    from matplotlib.ticker import MaxNLocator

    history = [
        get_train_and_validation_metrics(run.metrics(epochs))[1]
        for epochs in range(len(step_losses) + 1)
    ]
    scores = [name for name in history[-1] if name not in ("loss", "perplexity")]
    figure = Figure(figsize=(10 if scores else 5.5, 3.6), constrained_layout=True)
    panels = figure.subplots(1, 2 if scores else 1, squeeze=False)[0]
    panels[0].plot(*zip(*_thinned(step_losses)), color="0.6", linewidth=1, label="training")
    for axes, title, names in zip(panels, ("loss", "validation scores"), (["loss"], scores)):
        for name in names:
            points = [(epochs, row[name]) for epochs, row in enumerate(history) if name in row]
            label = "validation" if name == "loss" else name
            axes.plot(*zip(*points), marker="o", markersize=4, label=label)
        axes.set(title=title, xlabel="epochs")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="0.92")
        axes.legend(frameon=False)
    with new_file(run.folder / "curves.png", force=True) as path:
        figure.savefig(path, dpi=100)


def _thinned(step_losses: Sequence[Sequence[float]]) -> List[Tuple[float, float]]:
    """The mean loss of each short stretch of steps, at its middle."""
    points = []
    for epoch, losses in enumerate(step_losses):
        size = len(losses) // _POINTS_PER_EPOCH + 1
        for start in range(0, len(losses), size):
            stretch = losses[start : start + size]
            points.append((epoch + (start + len(stretch) / 2) / len(losses), fmean(stretch)))
    return points
