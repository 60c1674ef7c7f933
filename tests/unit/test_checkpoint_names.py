import pytest

from remory.engine.checkpoint_names import choose_checkpoint, starter_revision
from remory.settings import ModelSettings
from tests.support.paths import ROOT


@pytest.mark.parametrize(
    ("settings", "checkpoint"),
    [
        ({}, "starter"),
        ({"actor_revision": "main"}, "starter"),
        ({"actor_revision": starter_revision()}, "starter"),
        ({"actor_revision": "0" * 40}, None),
        ({"actor": "acme/other", "actor_revision": starter_revision()}, None),
    ],
)
def test_the_starter_comes_only_with_its_own_actor(settings, checkpoint):
    assert choose_checkpoint(ModelSettings(**settings)) == checkpoint


@pytest.mark.parametrize(
    "name",
    ["README.md", "docs/walkthrough.md"]
    + [f"examples/{name}.py" for name in ("demo_comparison", "proxy", "agent_loop", "langchain_agent")],
)
def test_the_examples_load_the_weights_that_the_starter_is_for(name):
    assert starter_revision() in (ROOT / name).read_text()
