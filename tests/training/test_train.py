import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from remory.cli.main import app
from remory.errors import InvalidInputError
from remory.model.checkpoint import load_checkpoint
from remory.training.run_folder import save_snapshot
from remory.training.teacher import TeacherCache
from tests.support.corpus import FLAGS, conversation, write_corpus
from tests.support.endpoint import completion, scripted_endpoint
from tests.support.models import ARCHITECTURES, write_actor
from tests.support.processes import run_in_two_processes
from tests.support.stack import wait_until


@pytest.fixture
def no_plots(monkeypatch):
    """For a test that does not look at loss.png, which takes longer to draw than a tiny stage takes to train."""
    monkeypatch.setattr("remory.training.run.plot_losses", lambda *_: None)


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def words(actor_folder, corpus, out, *more):
    options = ["--actor", actor_folder, "--block-tokens", 256, "--limit", 8, "--batch", 2, *FLAGS, *more]
    options += ["--picker-epochs", 2]
    return [str(word) for word in ("train", "--data", corpus, "--out", out, "--json", *options)]


@pytest.mark.parametrize(("architecture", "variant"), [("picks", "Q1"), ("q1", "Q1"), ("q2", "Q2")])
def test_every_stage_lowers_its_loss_and_leaves_the_actor_as_it_was(new_run, tmp_path, architecture, variant):
    run = new_run(architecture=architecture, stage1_epochs=3, picker_epochs=3, epochs=3, learning_rate=3e-3)
    actor = run.encoder.actor.model
    before = {name: tensor.clone() for name, tensor in actor.state_dict().items()}

    curves = run.train(tmp_path)["curves"]

    assert list(curves) == ["Picker"] * (architecture == "picks") + ["Stage I", "Stage II"]
    for curve in curves.values():
        epoch = len(curve["losses"]) // 3
        assert sum(curve["losses"][-epoch:]) < sum(curve["losses"][:epoch])
    assert all(torch.equal(tensor, before[name]) for name, tensor in actor.state_dict().items())
    assert all(each.grad is None for each in actor.parameters())
    assert load_checkpoint(str(tmp_path)).config.variant == variant
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("no_plots")
def test_the_saved_network_is_the_trained_one(new_run, tmp_path):
    run = new_run(architecture="q1")
    run.train(tmp_path)
    features = torch.randn(9, run.encoder.network.fc.in_features)

    saved = load_checkpoint(str(tmp_path)).network

    torch.testing.assert_close(saved.project(features), run.encoder.network.project(features), atol=0.03, rtol=0)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.usefixtures("no_plots")
def test_gradients_reach_the_network_through_any_actor(new_run, tmp_path, architecture):
    dtype = "bfloat16" if architecture == "qwen3" else "float32"
    run = new_run(actor=write_actor(tmp_path / "actor", architecture), dtype=dtype, limit=1)

    run.train(tmp_path / "out")

    assert run.encoder.network.mask_embedding.grad.abs().sum() > 0


@pytest.mark.parametrize("snapshots", [3, 8, 10], ids=["within a stage", "between stages", "in the last stage"])
@pytest.mark.usefixtures("no_plots")
def test_a_stopped_run_goes_on_exactly_without_the_teacher(new_run, trained, tmp_path, monkeypatch, snapshots):
    saved = []

    def save_then_stop(*what):
        saved.append(save_snapshot(*what))
        if len(saved) == snapshots:
            raise KeyboardInterrupt

    monkeypatch.setattr("remory.training.trainer.save_snapshot", save_then_stop)
    with pytest.raises(KeyboardInterrupt):
        new_run().train(tmp_path, save_every_s=0)
    monkeypatch.delattr(TeacherCache, "fill")

    new_run().train(tmp_path, save_every_s=0)

    assert len(saved) == 12
    assert weights(tmp_path) == weights(trained)


@pytest.mark.usefixtures("no_plots")
def test_a_killed_command_resumes_to_the_same_bytes(actor_folder, corpus, trained, tmp_path):
    command = words(actor_folder, corpus, tmp_path, "--save-every", 0)
    with subprocess.Popen([sys.executable, "-m", "remory", *command]) as process:
        wait_until((tmp_path / "work" / "snapshot.safetensors").exists)
        process.kill()
    assert not (tmp_path / "manifest.json").exists()

    done = CliRunner().invoke(app, command, catch_exceptions=False)

    assert done.exit_code == 0, done.output
    assert weights(tmp_path) == weights(trained)
    assert json.loads(done.stdout)["examples"] == {"Picker": 8, "Stage II": 8}
    assert "Stage II: 4/4, loss" in done.stderr


def test_two_processes_make_the_updates_of_one(actor_folder, corpus, trained, tmp_path):
    report = run_in_two_processes(words(actor_folder, corpus, tmp_path / "out"), tmp_path)

    alone = json.loads((trained / "training.json").read_text())["curves"]
    for name, curve in report["curves"].items():
        assert curve["losses"] == pytest.approx(alone[name]["losses"], rel=1e-3)
    torch.testing.assert_close(
        *(load_file(each / "model.safetensors") for each in (tmp_path / "out", trained)), atol=2e-3, rtol=0.02
    )


def test_a_folder_of_other_files_or_another_run_is_left_alone(new_run, trained, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    (tmp_path / "work").mkdir()
    before = weights(trained)

    with pytest.raises(InvalidInputError, match="is not empty"):
        new_run().train(tmp_path)
    with pytest.raises(InvalidInputError, match="another epochs, seed"):
        new_run(epochs=2, seed=1).train(trained)
    assert ((tmp_path / "config.json").read_text(), weights(trained)) == ("mine", before)


def test_a_run_with_another_picker_is_left_alone(new_run, trained, monkeypatch):
    monkeypatch.setattr("remory.model.untrained._LONGEST_SPAN", 3)

    with pytest.raises(InvalidInputError, match="another picker;"):
        new_run().train(trained)


def test_data_without_examples_says_why(new_run, tmp_path):
    short = write_corpus(tmp_path / "short.jsonl", [conversation(task, steps=1) for task in range(9)])

    with pytest.raises(InvalidInputError, match=r"no examples: \d x no usable assistant turn"):
        new_run(data=short).train(tmp_path / "out")


@pytest.mark.usefixtures("no_plots")
def test_an_endpoints_summaries_are_asked_for_once(new_run, tmp_path, monkeypatch):
    with scripted_endpoint(*[completion("Read the parts.")] * 50) as (url, requests):
        monkeypatch.setenv("REMORY_SUMMARY_URL", url)
        new_run(summary_source="endpoint", limit=2).train(tmp_path)
        asked = len(requests)
        new_run(summary_source="endpoint", limit=2).train(tmp_path)

    assert len(requests) == asked > 0
    assert not load_checkpoint(str(tmp_path)).config.summary.extractive
