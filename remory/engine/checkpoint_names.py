"""Which checkpoint the settings ask for, and where it is. This needs no torch."""

from pathlib import Path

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
    is_default_actor = (settings.actor or DEFAULT_ACTOR).lower() == DEFAULT_ACTOR.lower()
    if is_default_actor and settings.actor_revision in (None, "main"):
        return STARTER
    return None
