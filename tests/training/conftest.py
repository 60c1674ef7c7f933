import pytest

from remory.settings import ModelSettings
from remory.training.conversations import read_conversations
from remory.training.reporting import Reporter
from remory.training.run import Run
from tests.support.corpus import recipe, write_corpus
from tests.support.models import write_actor


@pytest.fixture(scope="session")
def actor_folder(tmp_path_factory):
    return write_actor(tmp_path_factory.mktemp("actor"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("data") / "corpus.jsonl.gz")


@pytest.fixture(scope="session")
def new_run(actor_folder, corpus):
    def new(actor=actor_folder, data=corpus, dtype="float32", **changes):
        settings = ModelSettings(actor=str(actor), device="cpu", dtype=dtype)
        return Run(read_conversations([data]), recipe(**changes), settings, Reporter())

    return new


@pytest.fixture(scope="session")
def trained(new_run, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    new_run().train(out)
    return out


@pytest.fixture
def no_plots(monkeypatch):
    """For a test that does not look at loss.png, which takes longer to draw than a tiny stage takes to train."""
    monkeypatch.setattr("remory.training.run.plot_losses", lambda *_: None)


@pytest.fixture
def in_float32(monkeypatch):
    """For a command that is compared with `trained`. By itself it would use bfloat16 on a CPU that has it."""
    monkeypatch.setenv("REMORY_DTYPE", "float32")
