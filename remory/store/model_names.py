"""Telling whether two names are of one model."""

import re

_HUB_ID = re.compile(r"(\w[\w.-]*)/([^/]+)")
_HUB_CACHE_FOLDER = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/")


def is_same_model(one: str, other: str) -> bool:
    """Compare two hub ids or folders. Owners are compared only if both names have one."""
    owner, name = _owner_and_name(one)
    others_owner, others_name = _owner_and_name(other)
    return name == others_name and (owner == others_owner or not owner or not others_owner)


def _owner_and_name(model: str) -> tuple[str, str]:
    """Split a Hugging Face id, or its folder in the cache. Any other folder has no owner."""
    model = model.lower().rstrip("/")
    found = _HUB_ID.fullmatch(model) or _HUB_CACHE_FOLDER.search(model)
    if found:
        return found[1], found[2]
    return "", model.rpartition("/")[2]
