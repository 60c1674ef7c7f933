"""Training a network that packs."""

import json
from itertools import chain, repeat

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from remory.cli.main import app
from remory.errors import InvalidInputError
from remory.model.checkpoint import load_checkpoint
from remory.model.packing.kinds import Kind, kinds_table
from remory.model.packing.slots import NO_TOKEN
from remory.model.untrained import as_before_training
from remory.training.examples import Example
from remory.training.muon import Muon
from remory.training.packing_objectives import repeated_tokens
from remory.training.quizzes import Quizzes
from remory.training.run_folder import save_snapshot
from remory.training.trainer import Trainer
from tests.support.corpus import FLAGS, conversation, write_corpus
from tests.support.models import ARCHITECTURES, write_actor

PACKS = {
    "architecture": "packs",
    "ratio": 3,
    "writer_width": 32,
    "stage1_epochs": 1,
    "stage1_tokens": 256,
    "learning_rate": 3e-3,
}
pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture(scope="module")
def packed(new_run, tmp_path_factory):
    out = tmp_path_factory.mktemp("packed")
    new_run(**PACKS).train(out)
    return out


def tensors(folder):
    return load_file(folder / "model.safetensors")


def test_every_stage_lowers_its_validation_loss(packed):
    report = json.loads((packed / "training.json").read_text())

    assert list(report["curves"]) == ["Stage I", "Picker", "Stage II"]
    assert report["warnings"] == []
    assert load_checkpoint(str(packed)).config.variant == "packs"


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_gradients_reach_the_writer_through_any_actor(new_run, tmp_path, architecture):
    dtype = "bfloat16" if architecture == "qwen3" else "float32"
    actor = write_actor(tmp_path / "actor", architecture)
    run = new_run(actor=actor, dtype=dtype, **PACKS | {"limit": 1, "epochs": 0, "picker_epochs": 0})

    run.train(tmp_path / "out")

    assert run.encoder.network.writer.linear.weight.grad.abs().sum() > 0


def test_muon_takes_the_steps_of_torchs_own():
    generator = torch.Generator().manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.zeros(24, 8)) for _ in range(2))
    optimizers = [Muon([ours]), torch.optim.Muon([theirs], weight_decay=0.01, adjust_lr_fn="match_rms_adamw")]

    for _ in range(3):
        ours.grad = torch.randn(24, 8, generator=generator)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.1
            optimizer.step()

    assert (ours - theirs).norm() < 0.03 * theirs.norm()


@pytest.mark.parametrize("stage", ["Stage I", "Stage II"])
def test_a_stopped_run_goes_on_exactly(new_run, packed, tmp_path, monkeypatch, stage):
    def save_then_stop(file, snapshot, network):
        save_snapshot(file, snapshot, network)
        if stage in snapshot.progress.curves and len(snapshot.progress.curves[stage].losses) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("remory.training.trainer.save_snapshot", save_then_stop)
    with pytest.raises(KeyboardInterrupt):
        new_run(**PACKS).train(tmp_path, save_every_s=0)

    new_run(**PACKS).train(tmp_path, save_every_s=0)

    torch.testing.assert_close(tensors(tmp_path), tensors(packed), atol=0, rtol=0)


def test_the_size_of_a_pass_does_not_change_the_data(new_run, packed, tmp_path):
    report = new_run(**PACKS | {"epochs": 0, "picker_epochs": 0}).train(tmp_path, pass_tokens=1)

    batched = json.loads((packed / "training.json").read_text())["curves"]["Stage I"]["losses"]
    assert report["curves"]["Stage I"]["losses"] == pytest.approx(batched, rel=1e-3)


def test_stage_2_keeps_no_weights_that_have_unlearned_the_quizzes(new_run, tmp_path, monkeypatch):
    replies_then_quizzes = chain([2, 1, 1, 1.2], repeat(1))
    monkeypatch.setattr(Trainer, "mean_loss", lambda *_: next(replies_then_quizzes))
    monkeypatch.setattr("remory.training.trainer._validation_points", lambda stage: {len(stage.updates)})

    report = new_run(**PACKS | {"limit": 2, "stage1_epochs": 0, "picker_epochs": 0}).train(tmp_path)

    assert report["warnings"] == ["Stage II never did better on validation, so its initial weights were kept."]


def test_documents_alone_are_refused_before_stage_1_unless_only_that_is_asked_for(new_run, tmp_path):
    data = write_corpus(tmp_path / "pages.jsonl", [{"text": f"Page {number} is short."} for number in range(9)])

    with pytest.raises(InvalidInputError, match="a document has no turns"):
        new_run(data=data, **PACKS).train(tmp_path / "out")
    report = new_run(data=data, **PACKS, epochs=0, picker_epochs=0).train(tmp_path / "out")

    assert list(report["curves"]) == ["Stage I"]


def test_a_run_goes_on_from_a_checkpoint_and_remembers_the_tasks_of_both(packed, tmp_path):
    more = write_corpus(tmp_path / "more.jsonl", [conversation(task) for task in range(20, 32)])
    words = ["train", "--architecture", "packs", "--start-from", packed, "--data", more, "--out", tmp_path / "out"]
    words += ["--stage1-epochs", 0, "--epochs", 0, "--limit", 8, *FLAGS]

    done = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)

    assert done.exit_code == 0, done.output
    before, after = tensors(packed), tensors(tmp_path / "out")
    assert {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])} == {"scorer"}
    earlier, later = (load_checkpoint(str(each)).config for each in (packed, tmp_path / "out"))
    assert earlier.seen_tasks < later.seen_tasks
    assert earlier.budget_share == later.budget_share


def test_only_a_checkpoint_that_packs_can_be_started_from(new_run, trained):
    with pytest.raises(InvalidInputError, match="needs a checkpoint that packs"):
        new_run(**PACKS, start_from=str(trained))
    with pytest.raises(InvalidInputError, match="goes with --architecture packs"):
        new_run(start_from=str(trained))


def test_the_untrained_control_has_the_trained_scorer_and_the_initial_writer(new_run, packed):
    fresh, checkpoint = new_run(**PACKS).encoder, load_checkpoint(str(packed))

    control = as_before_training(checkpoint, fresh.actor).network

    torch.testing.assert_close(control.scorer.state_dict(), checkpoint.network.scorer.state_dict())
    torch.testing.assert_close(control.writer.state_dict(), fresh.network.writer.state_dict())
    assert not torch.equal(control.writer.linear.weight, checkpoint.network.writer.linear.weight)


def test_the_scorers_target_is_what_the_replies_repeat_and_a_later_one_counts_less():
    example = Example(
        conversation=None,
        prefix_ids=[],
        teacher_ids=[],
        history_ids=[],
        packed_ids=list(range(10, 26)),
        continuation_ids=[1, 2, 3],
        target_ids=[11, 12, 13, 14, 15, 0, 24, 25],
        next_replies=[[11, 12, 13, 14, 15, 0, 0, 22, 23, 24, 25], [14, 15, 16, 17, 18]],
    )

    assert repeated_tokens(example).tolist() == [0] + [1] * 5 + [0.5] * 3 + [0] * 3 + [1] * 4


@pytest.mark.parametrize("length", [1, 5, 48, 700])
@pytest.mark.parametrize("may_scramble", [False, True])
def test_a_quiz_quotes_what_it_packs_and_scores_no_token_twice(length, may_scramble):
    spellings = ["\n", *(f" w{chr(97 + number % 26)}" for number in range(5000))]
    table = kinds_table(spellings, (), range(2500)).bool().numpy()
    quizzes = Quizzes(np.arange(1, 5001), table, ratio=3, separator=[0])

    for seed in range(20):
        quiz = quizzes.draw(length, np.random.default_rng(seed), may_scramble=may_scramble)

        quoted = quiz.quotations[~table[quiz.quotations, Kind.ENDS_LINE]]
        assert len(quoted) == length
        assert {*quiz.slots.ids.flat, *quiz.text} - {NO_TOKEN} <= set(quoted)
        assert quiz.weights.any()
        assert not quiz.weights[quiz.quotations == 0].any()
        assert may_scramble or len(set(quoted)) == length
