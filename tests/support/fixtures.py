"""One real stack with a tiny actor, which the integration, gateway and release tests share."""

import pytest

from remory.engine.client import TritonClient
from remory.settings import ModelSettings
from remory.store.bucket import Bucket
from tests.support.idle import IdleService
from tests.support.stack import Stack


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Settings for a tiny actor and a Q2 checkpoint, in bfloat16 as on a GPU."""
    from tests.support.models import write_actor, write_checkpoint  # The unit tests need not load torch.

    folder = tmp_path_factory.mktemp("models")
    return {
        "actor": str(write_actor(folder / "actor")),
        "checkpoint": str(write_checkpoint(folder / "checkpoint")),
        "dtype": "bfloat16",
        "device": "cpu",
    }


@pytest.fixture(scope="session")
def stack(tmp_path_factory, tiny):
    stack = Stack(tmp_path_factory.mktemp("shared") / "home", summary_source="extractive", **tiny)
    with stack.stopped_afterwards():
        stack.run("up")
        yield stack


@pytest.fixture(scope="session")
def encoder(tiny):
    """The same model as the stack's, in this process."""
    from remory.engine.loading import load_encoder

    return load_encoder(ModelSettings(**tiny))[0]


@pytest.fixture(scope="session")
def client(stack):
    return stack.client()


@pytest.fixture(scope="session")
def bucket(stack):
    return Bucket(stack.services)


@pytest.fixture(scope="session")
def engine(stack):
    return TritonClient(stack.services)


@pytest.fixture
def session(request):
    return request.node.name


@pytest.fixture
def idle(stack, engine):
    return IdleService(stack, engine)
