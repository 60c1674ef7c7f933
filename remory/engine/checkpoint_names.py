"""Which checkpoint and revision the settings ask for, and where that is. This needs no torch."""

from pathlib import Path

from remory.engine.small_files import read_config
from remory.settings import DEFAULT_ACTOR, ModelSettings

STARTER = "starter"
_STARTER_FOLDER = Path(__file__).parents[1] / "starter"


def checkpoint_location(name: str) -> str:
    """Return the folder or the hub name of a checkpoint, which may be the starter."""
    return str(_STARTER_FOLDER) if name == STARTER else name


def choose_checkpoint(settings: ModelSettings) -> str | None:
    """Return the name of the checkpoint to load, if there is one.

    The starter comes with the default actor, unless that is asked for at another revision.
    """
    if settings.checkpoint:
        return settings.checkpoint
    if not _is_default(settings.actor or DEFAULT_ACTOR):
        return None
    return STARTER if settings.actor_revision in (None, "main", starter_revision()) else None


def choose_revision(actor: str, asked_for: str | None) -> str | None:
    """Return the revision to load an actor at, where no checkpoint names one.

    The default actor stays at the starter's commit, so that a push to the hub changes nothing.
    """
    if asked_for is None and _is_default(actor):
        return starter_revision()
    return asked_for


def starter_revision() -> str:
    """Return the commit of the default actor that the starter was trained for."""
    return str(read_config(_STARTER_FOLDER)["target_revision"])


def _is_default(actor: str) -> bool:
    return actor.lower() == DEFAULT_ACTOR.lower()
