"""`remory eval`."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from remory.cli.evaluate_agent import (
    DEFAULT_CASES,
    Experiment,
    measure_agent,
    measure_research,
    show_agent,
    show_next_call,
    show_research,
)
from remory.cli.evaluate_context import measure_context, show_context
from remory.cli.evaluate_recall import Measure, measure_recall, show_recall
from remory.cli.options import (
    ActorName,
    JsonFlag,
    MaxHistory,
    MaxTargets,
    MoreFiles,
    Room,
    clear_errors,
    given,
    needs_extra,
    print_json,
    report,
    say,
    stderr,
)
from remory.errors import InvalidInputError
from remory.evaluation.agent.families import generate_tasks
from remory.evaluation.summhay import read_questions
from remory.settings import ModelSettings, load
from remory.training.conversations import read_conversations
from remory.training.options import Lengths, SummarySource

_ROOMS_OF_HISTORY = 8
_WHOLE_REPLY = 256
_FEWEST_TASKS = 20
_TOO_FEW_TASKS = (
    f"Note: with fewer than {_FEWEST_TASKS} tasks the intervals are too narrow to trust."
)
_VALUE_TITLES = {
    "needed": "Values that the next action took from the folded history",
    "planted_one": "Planted values, after one compaction",
    "planted_five": "Planted values, after five compactions",
}
_NOT_SUMMHAY = "This is a probe on SummHay's documents, not the published SummHay score."


def evaluate(
    data: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE...", help="Conversations, as for train. For context, any agent's log too."
        ),
    ] = None,
    more_files: MoreFiles = None,
    summhay: Annotated[
        Path | None, typer.Option(help="A SummHay file or folder, for the source probe.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=2, help="Most examples, questions, runs or tasks.")
    ] = None,
    checkpoint: Annotated[
        str | None, typer.Option(help="A folder or hub name, in place of REMORY_CHECKPOINT.")
    ] = None,
    actor: ActorName = None,
    room: Room = Lengths.room,
    max_history: MaxHistory = None,
    max_targets: MaxTargets = _WHOLE_REPLY,
    summary_source: Annotated[
        SummarySource | None, typer.Option(help="Default: the checkpoint's.")
    ] = None,
    plot: Annotated[Path, typer.Option(help="Where to write the plot.")] = Path("eval.png"),
    measure: Annotated[
        Measure,
        typer.Option(help="The soft tokens, the context's text, an agent, or one part of recall."),
    ] = "memory",
    quick: Annotated[
        bool,
        typer.Option("--quick", help="For context: no fifth compactions, other rooms or plot."),
    ] = False,
    url: Annotated[
        str | None,
        typer.Option(
            help="For agent and research: the model server. Its key is REMORY_UPSTREAM_API_KEY."
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(help="The model's name at --url.")] = None,
    seed: Annotated[int, typer.Option(help="For generated tasks and questions.")] = 0,
    max_tokens: Annotated[int, typer.Option(min=16, help="The longest reply from --url.")] = 2048,
    parallel: Annotated[int, typer.Option(min=1, max=256, help="Requests to --url at once.")] = 4,
    work: Annotated[
        Path | None, typer.Option(help="A folder in which to keep replies and transcripts.")
    ] = None,
    soft_tokens: Annotated[
        bool,
        typer.Option("--soft-tokens", help="For agent: add memory, made by the running service."),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure what soft tokens are worth, what a context keeps, how an agent does, or recall."""
    with clear_errors(as_json):
        files = [*(data or ()), *(more_files or ())]
        if quick and measure != "context":
            raise InvalidInputError("--quick goes with --measure context")
        if soft_tokens and measure != "agent":
            raise InvalidInputError("--soft-tokens goes with --measure agent")
        if measure in ("agent", "research", "next-call") and (files or summhay):
            raise InvalidInputError(f"--measure {measure} makes its own tasks, and takes no data")
        if measure in ("agent", "research"):
            if not url or not model:
                raise InvalidInputError(f"--measure {measure} needs --url and --model")
            experiment = Experiment(
                url=url,
                model=model,
                actor=actor,
                seed=seed,
                count=limit or DEFAULT_CASES,
                max_tokens=max_tokens,
                parallel=parallel,
                work=work,
            )
            if measure == "agent":
                _check_plot(plot)
                outcome = measure_agent(experiment, room=room, soft_tokens=soft_tokens, plot=plot)
                show = print_json if as_json else show_agent
            else:
                outcome = measure_research(experiment)
                show = print_json if as_json else show_research
            if experiment.count < _FEWEST_TASKS:
                report(_TOO_FEW_TASKS)
            show(outcome)
            return
        if url or model or work:
            raise InvalidInputError("--url, --model and --work go with --measure agent or research")
        if measure == "next-call":
            settings = load(ModelSettings, **given(actor=actor, checkpoint=checkpoint))
            show = print_json if as_json else show_next_call
            show(_measure_next_call(settings, summary_source, seed, limit or DEFAULT_CASES, room))
            return
        if measure == "context":
            if summhay or not files:
                raise InvalidInputError("--measure context takes --data alone")
            if not quick:
                _check_plot(plot)
            kept = measure_context(
                files, actor=actor, room=room, limit=limit, plot=None if quick else plot
            )
            if kept["tasks"] < _FEWEST_TASKS:
                report(_TOO_FEW_TASKS)
            show = print_json if as_json else show_context
            show(kept)
            return
        if not files and not summhay:
            raise InvalidInputError("pass --data, --summhay or both")
        if measure != "memory":
            runs = read_conversations(files)[:limit]
            measured = measure_recall(measure, runs, _haystacks(summhay) if summhay else [])
            show = print_json if as_json else show_recall
            show(measured)
            return
        if files:
            _check_plot(plot)
        max_history = max_history or _ROOMS_OF_HISTORY * room
        lengths = Lengths(room=room, max_history=max_history, max_targets=max_targets)
        conversations = read_conversations(files)
        questions = read_questions(_haystacks(summhay)) if summhay else []
        with needs_extra("train"):
            from remory.evaluation.plot import plot_results
            from remory.evaluation.run import Evaluation
            from remory.training.reporting import Reporter
        settings = load(ModelSettings, **given(actor=actor, checkpoint=checkpoint))
        evaluation = Evaluation(settings, lengths, summary_source, Reporter(stderr))
        measured_model = evaluation.description.model
        if not measured_model.trained:
            report("Note: this actor has no checkpoint, so an untrained network is measured.")
        results = measured_model.model_dump(include={"actor", "checkpoint", "trained", "dtype"})
        results |= {"summary_source": evaluation.summary_source, **asdict(lengths)}
        if files:
            results |= evaluation.next_turns(conversations, limit) | {"plot": str(plot)}
            if evaluation.accelerator.is_main_process:
                plot_results(results, plot)
                if results["tasks"] < _FEWEST_TASKS:
                    report(_TOO_FEW_TASKS)
        if summhay:
            results["summhay"] = evaluation.attribution(questions, limit) | {"note": _NOT_SUMMHAY}
    if not evaluation.accelerator.is_main_process:
        return
    if as_json:
        print_json(results)
        return
    if files:
        _show_turns(results)
    if summhay:
        _show_probe(results["summhay"])


def _measure_next_call(
    settings: ModelSettings, summary_source: SummarySource | None, seed: int, count: int, room: int
) -> dict[str, Any]:
    with needs_extra("train"):
        from remory.evaluation.agent.next_call import score_next_calls
        from remory.evaluation.run import Evaluation
        from remory.training.reporting import Reporter
    lengths = Lengths(room=room, max_history=_ROOMS_OF_HISTORY * room, max_targets=_WHOLE_REPLY)
    evaluation = Evaluation(settings, lengths, summary_source, Reporter(stderr))
    results = evaluation.description.model.model_dump(include={"actor", "checkpoint", "trained"})
    scored = score_next_calls(evaluation, generate_tasks(seed, count, room))
    return results | {"seed": seed, "room": room} | scored


def _haystacks(path: Path) -> list[Path]:
    files = sorted(path.glob("*.json")) if path.is_dir() else [path]
    if not files:
        raise InvalidInputError(f"--summhay {path} holds no .json file")
    return files


def _check_plot(plot: Path) -> None:
    """Refuse a path that cannot take the plot now, and not after an hour's work."""
    if plot.suffix.lower() not in (".png", ".svg", ".pdf") or plot.is_dir():
        raise InvalidInputError(f"--plot must name a .png, .svg or .pdf file, got {plot}")
    if not plot.parent.is_dir() or not os.access(plot if plot.exists() else plot.parent, os.W_OK):
        raise InvalidInputError(f"--plot {plot} cannot be written")


def _show_turns(results: dict[str, Any]) -> None:
    sample = f"{results['examples']} examples from {results['tasks']} tasks"
    say(f"{sample}; KL and NLL are in nats a token.\n")
    say(
        f"{'':<18}{'Reverse KL':>11}{'Forward KL':>11}{'NLL':>8}{'Top-1':>7}{'Positions':>10}"
        "  Memory's lead (95%)"
    )
    for name, kl in results["kl"].items():
        row = (
            f"{name:<18}{kl:>11.3f}{results['forward_kl'][name]:>11.3f}{results['nll'][name]:>8.3f}"
            f"{results['top1'][name]:>7.1%}{results['positions'][name]:>10,.0f}"
        )
        lead = results["advantage"].get(name)
        if lead:
            low, high = lead["ci95"]
            row += f"  {lead['mean']:+.3f} ({low:+.3f} to {high:+.3f})"
        say(row)
    say("")
    for name, part in {"all": results, **results["by_compaction"]}.items():
        closed = part["gap_closed"]
        if closed is not None:
            say(f"Gap closed in {name} compactions: {closed:.1%} ({part['examples']} examples)")
    openings = results["first_48"]
    if openings["share_of_gain"] is not None:
        say(
            f"Replies' first 48 tokens are {openings['share_of_targets']:.0%} of the targets, "
            f"and give {openings['share_of_gain']:.0%} of the gain."
        )
    if results["kl"]["text_only"] <= results["kl"]["memory"]:
        say("Text alone did better than these soft tokens, at the same budget.")
    _show_values(results["values"])
    for reason, count in results["skipped"].items():
        say(f"Skipped {count}: {reason}")
    say(f"The plot is in {results['plot']}")


def _show_values(values: dict[str, Any]) -> None:
    for key, title in _VALUE_TITLES.items():
        probe = values[key]
        if probe is None:
            say(f"\n{title}: the data gives none.")
            continue
        say(f"\n{title} ({probe['values']}, from {probe['tasks']} tasks):\n")
        say(f"{'':<18}{'Right':>7}{'Near miss':>11}{'Plausible':>11}  Memory's lead (95%)")
        for name, right in probe["right"].items():
            row = f"{name:<18}{right:>7.0%}"
            row += f"{probe['near_miss'][name]:>11.0%}{probe['plausible'][name]:>11.0%}"
            lead = probe["advantage"].get(name)
            if lead and lead["ci95"]:
                low, high = lead["ci95"]
                row += f"  {lead['mean']:+.0%} ({low:+.0%} to {high:+.0%})"
            say(row)
    say("")


def _show_probe(probe: dict[str, Any]) -> None:
    question = f"Which of {probe['documents']} documents holds an insight"
    say(f"\n{question}, over {probe['questions']} questions:\n")
    say(f"{'':<18}{'Accuracy':>9}  NLL of the right number (95%)")
    for name, (low, high) in probe["nll_ci95"].items():
        nll = f"{probe['nll'][name]:.3f} ({low:.3f} to {high:.3f})"
        say(f"{name:<18}{probe['accuracy'][name]:>9.1%}  {nll}")
    say(probe["note"])
