import json
import re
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
from remory.training.trainer import Trainer
from tests.support.corpus import FLAGS, conversation, write_corpus
from tests.support.endpoint import completion, scripted_endpoint
from tests.support.models import ARCHITECTURES, write_actor
from tests.support.processes import run_in_two_processes
from tests.support.stack import wait_until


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


@pytest.mark.parametrize("architecture", ["q1", "q2"])
@pytest.mark.usefixtures("no_plots")
def test_the_warm_up_comes_first_and_brings_soft_tokens_closer_to_the_embeddings(new_run, tmp_path, architecture):
    run = new_run(architecture=architecture, warm_up_epochs=4, stage1_epochs=1, epochs=0, learning_rate=3e-3)

    curves = run.train(tmp_path)["curves"]

    assert list(curves) == ["Warm-up", "Stage I"]
    losses = curves["Warm-up"]["losses"]
    epoch = len(losses) // 4
    assert sum(losses[-epoch:]) < 0.9 * sum(losses[:epoch])


@pytest.mark.parametrize("architecture", ["packs", "picks"])
def test_networks_that_start_from_embeddings_refuse_a_warm_up(new_run, architecture):
    with pytest.raises(InvalidInputError, match="--warm-up-epochs goes with --architecture q1 or q2"):
        new_run(architecture=architecture, warm_up_epochs=1)


@pytest.mark.parametrize(("architecture", "stage1_epochs"), [("packs", 1), ("picks", 0)])
def test_a_passage_length_that_no_stage_would_use_is_refused(new_run, architecture, stage1_epochs):
    with pytest.raises(InvalidInputError, match="--max-passage goes with the Stage I of"):
        new_run(architecture=architecture, stage1_epochs=stage1_epochs, max_passage=64)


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
def test_a_stopped_run_goes_on_exactly_with_the_teachers_files(new_run, trained, tmp_path, monkeypatch, snapshots):
    saved = []

    def save_then_stop(*what):
        saved.append(save_snapshot(*what))
        if len(saved) == snapshots:
            raise KeyboardInterrupt

    monkeypatch.setattr("remory.training.trainer.save_snapshot", save_then_stop)
    with pytest.raises(KeyboardInterrupt):
        new_run().train(tmp_path, save_every_s=0)
    written = {file: file.stat().st_mtime_ns for file in (tmp_path / "work" / "teacher").iterdir()}

    new_run().train(tmp_path, save_every_s=0)

    assert written
    assert {file: file.stat().st_mtime_ns for file in written} == written
    assert len(saved) == 12
    assert weights(tmp_path) == weights(trained)


@pytest.mark.usefixtures("no_plots")
@pytest.mark.usefixtures("in_float32")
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
    assert re.search(r"Stage II: 4/4, loss [\d.]+, [\d,]+ tokens/s", done.stderr)


@pytest.mark.usefixtures("in_float32")
def test_two_processes_make_the_updates_of_one(actor_folder, corpus, trained, tmp_path):
    report = run_in_two_processes(words(actor_folder, corpus, tmp_path / "out"), tmp_path)

    alone = json.loads((trained / "training.json").read_text())["curves"]
    for name, curve in report["curves"].items():
        assert curve["losses"] == pytest.approx(alone[name]["losses"], rel=1e-3)
    torch.testing.assert_close(
        *(load_file(each / "model.safetensors") for each in (tmp_path / "out", trained)), atol=2e-3, rtol=0.02
    )


@pytest.mark.usefixtures("no_plots")
def test_a_stage_that_does_harm_ends_with_its_initial_weights_and_says_so(new_run, tmp_path, monkeypatch):
    untouched = new_run(architecture="q1", epochs=0)
    untouched.train(tmp_path / "initial")
    step = torch.optim.AdamW.step

    def climb(optimizer):
        optimizer.param_groups[0]["maximize"] = True
        step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", climb)

    report = new_run(architecture="q1", learning_rate=0.01).train(tmp_path / "harmed")

    assert report["warnings"] == ["Stage II never did better on validation, so its initial weights were kept."]
    assert weights(tmp_path / "harmed") == weights(tmp_path / "initial")


@pytest.mark.usefixtures("no_plots")
def test_the_best_weights_are_kept_when_later_ones_are_worse(new_run, tmp_path, monkeypatch):
    run, seen = new_run(architecture="q1", epochs=3), []

    def scripted_loss(*_):
        seen.append(run.encoder.network.mask_embedding.detach().clone())
        return 1 if len(seen) == 2 else 2

    monkeypatch.setattr(Trainer, "mean_loss", scripted_loss)
    monkeypatch.setattr("remory.training.trainer._validation_points", lambda _: {4, 8, 12})

    report = run.train(tmp_path)

    assert (report["curves"]["Stage II"]["kept"], report["warnings"]) == (4, [])
    assert not torch.equal(seen[1], seen[3])
    assert torch.equal(load_file(tmp_path / "model.safetensors")["mask_embedding"], seen[1].bfloat16())


@pytest.mark.usefixtures("no_plots")
def test_without_validation_tasks_the_weights_are_called_unchecked(new_run, tmp_path):
    data = write_corpus(tmp_path / "data.jsonl", [conversation(0) | {"split": "train"}])

    report = new_run(data=data, architecture="q1", limit=2).train(tmp_path / "out")

    assert report["warnings"] == ["Stage II had no validation examples, so its last weights are unchecked."]
    assert load_checkpoint(str(tmp_path / "out")).config.budget_share is None


def test_the_checkpoint_records_the_share_with_the_least_validation_loss(trained):
    losses = json.loads((trained / "training.json").read_text())["loss_by_share"]

    assert list(losses) == ["0.125", "0.25", "0.5"]
    assert load_checkpoint(str(trained)).config.budget_share == float(min(losses, key=losses.get))


@pytest.mark.parametrize(
    ("asked", "has_it", "used"),
    [("auto", True, torch.bfloat16), ("auto", False, torch.float32), ("float32", True, torch.float32)],
)
def test_bfloat16_is_used_where_the_cpu_has_it(new_run, monkeypatch, asked, has_it, used):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_it})

    assert new_run(dtype=asked).encoder.actor.dtype == used


def test_a_folder_of_other_files_or_another_run_is_left_alone(new_run, trained, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    (tmp_path / "work").mkdir()
    before = weights(trained)

    with pytest.raises(InvalidInputError, match="is not empty"):
        new_run().train(tmp_path)
    with pytest.raises(InvalidInputError, match="another epochs, seed"):
        new_run(epochs=2, seed=1).train(trained)
    assert ((tmp_path / "config.json").read_text(), weights(trained)) == ("mine", before)


def test_an_older_releases_unfinished_run_is_named_as_such(new_run, tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "run.json").write_text('{"seed": 0}')
    (tmp_path / "work" / "snapshot.safetensors").touch()

    with pytest.raises(InvalidInputError, match="a run of an older release"):
        new_run().train(tmp_path)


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
