"""`remory eval --measure context`: does a context hold what the agent needed next?"""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from remory.cli.evaluate_recall import percent
from remory.cli.options import given, needs_extra, report, say, stderr
from remory.errors import ConfigError
from remory.evaluation.logs import read_runs
from remory.settings import DEFAULT_ACTOR, ModelSettings, load
from remory.training.reporting import Reporter

if TYPE_CHECKING:
    from remory.context.render import Renderer


def measure_context(
    files: Sequence[Path], *, actor: str | None, room: int, limit: int | None, plot: Path | None
) -> dict[str, Any]:
    """Without a plot, the measure is the quick one: first compactions at this room alone."""
    runs = read_runs(files, warn=lambda warning: report(f"Note: {warning}"))
    settings = load(ModelSettings, **given(actor=actor))
    actor = settings.actor or DEFAULT_ACTOR
    with needs_extra("worker"):
        from remory.evaluation.contexts import LANGCHAIN, installed_conditions, measure_contexts

        renderer = load_renderer(actor, settings.actor_revision)

    conditions = installed_conditions()
    is_quick = plot is None
    skipped = {}
    if LANGCHAIN not in conditions:
        skipped[LANGCHAIN] = "it needs the `langchain` extra"
    if plot and not find_spec("matplotlib"):
        skipped["plot"] = "it needs matplotlib"
        plot = None
    results = measure_contexts(
        runs,
        renderer,
        conditions,
        room=room,
        reporter=Reporter(stderr),
        limit=limit,
        fifth=not is_quick,
        other_rooms=[room // 2, room * 2] if plot else [],
    )
    if plot:
        from remory.evaluation.context_plot import plot_rooms

        plot_rooms(results, plot)
    return {"actor": actor, **results, "skipped": skipped, "plot": str(plot) if plot else None}


def load_renderer(actor: str, revision: str | None = None) -> "Renderer":
    """Load an actor's tokenizer, and none of its weights."""
    from transformers import AutoTokenizer

    from remory.context.render import Renderer
    from remory.engine.checkpoint_names import choose_revision

    folder = Path(actor).expanduser()
    source = folder if folder.is_dir() else actor
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            source, revision=choose_revision(actor, revision), trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise ConfigError(f"the tokenizer of {actor!r} cannot be loaded: {error}") from error
    return Renderer(tokenizer)


def show_context(results: dict[str, Any]) -> None:
    sample = f"{results['cuts']} cuts in {results['runs']} runs of {results['tasks']} tasks"
    say(f"{sample}, with a room of {results['room']:,} tokens.")
    for compaction in ("first", "fifth"):
        if results[compaction]:
            _show_table(compaction, results[compaction])
    say("")
    for name, reason in results.get("skipped", {}).items():
        say(f"Skipped {name}: {reason}")
    if results.get("plot"):
        say(f"The plot is in {results['plot']}")


def _show_table(compaction: str, table: dict[str, Any]) -> None:
    any_row = next(iter(table.values()))
    needed = f"{any_row['values']['of']:,} values and {any_row['lines']['of']:,} lines"
    say(f"\n{compaction.capitalize()} compactions: {any_row['contexts']} cuts need {needed}")
    say(f"{'':<11}{'Values kept (95%)':<27}{'Lines kept (95%)':<27}{'Room used':<21}Over budget")
    for name, row in table.items():
        kept = f"{percent(row['values']):<27}{percent(row['lines']):<27}"
        refused = f", and {row['refused']} refused" if row["refused"] else ""
        say(f"{name:<11}{kept}{_room_used(row['room_used']):<21}{row['over_budget']}{refused}")
    say("The same, as a mean in which each cut counts once")
    for name, row in table.items():
        say(f"{name:<11}{percent(row['values_per_cut']):<27}{percent(row['lines_per_cut'])}")


def _room_used(used: dict[str, float] | None) -> str:
    return f"{used['mean']:.0%} ({used['least']:.0%} to {used['most']:.0%})" if used else "none"
