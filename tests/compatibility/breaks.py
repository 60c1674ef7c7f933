"""Finds what would break a program that was written against a release.

Every recorded name must remain. Its facts may change only like this:

    required                  may go, but may not come, not even with a new part of an old name
    takes, choices, bases     may grow, and `choices` may go
    gives                     may shrink
    minimum, maximum          may widen or go
    name                      only labels a command's argument, so it may change, but not move to another place
    any other                 stays as it is, and may come where there was none
"""

import json

from tests.support.paths import DATA

RELEASES = sorted(path for path in (DATA / "releases").iterdir() if path.is_dir())
assert RELEASES, "no release is recorded"

LIMITS = ("required", "choices", "minimum", "maximum")


def find_breaks(released, today):
    """Return a sentence for each break between two descriptions from `surface.py`."""
    breaks = []
    for name, facts in released.items():
        if name not in today:
            breaks.append(f"{name} is gone")
            continue
        for fact in facts | today[name]:
            if not _still_holds(fact, facts, today[name]):
                breaks.append(f"{name}: {fact} was {_shown(fact, facts)}, and is {_shown(fact, today[name])}")
    for name, facts in today.items():
        owner = name.rpartition(" > ")[0]
        if name not in released and owner in released and facts.get("required"):
            breaks.append(f"{name} is new and required")
    return breaks + _moved_arguments(released, today)


def _still_holds(fact, released, today):
    if fact not in released:
        return fact not in LIMITS
    if fact not in today:
        return fact in LIMITS
    was, now = released[fact], today[fact]
    match fact:
        case "takes" | "choices" | "bases":
            return all(each in now for each in was)
        case "gives":
            return all(each in was for each in now)
        case "minimum":
            return now <= was
        case "maximum":
            return now >= was
    return fact == "name" or now == was


def _moved_arguments(released, today):
    was, now = _places(released), _places(today)
    return [f"{was[key]}, {key[1]}, has become {now[key]}" for key in was if now.get(key, was[key]) != was[key]]


def _places(surface):
    return {(name.rpartition(" > ")[0], facts["name"]): name for name, facts in surface.items() if "name" in facts}


def _shown(fact, facts):
    return json.dumps(facts[fact]) if fact in facts else "not set"


def missing_json_keys(command, printed):
    """Return the keys that some release's `remory COMMAND --json` printed, and that `printed` lacks.

    In json_keys.json, "hits.text" is the key `text` of the object under `hits`, or of each object in that list.
    """
    recorded = [json.loads((release / "json_keys.json").read_text()) for release in RELEASES]
    keys = {key for each in recorded for key in each.get(command, ())}
    assert keys, f"no release has keys for {command!r}"
    return sorted(key for key in keys if not _has(printed, key.split(".")))


def _has(value, path):
    if not path:
        return True
    if isinstance(value, list):
        return all(_has(item, path) for item in value)
    return isinstance(value, dict) and path[0] in value and _has(value[path[0]], path[1:])
