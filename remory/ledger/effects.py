"""What a successful call leaves behind, which an agent should not redo.

That is a changed file, a visited page, or an action that must happen only once, such as a push.
"""

import posixpath
import re
from collections.abc import Iterator
from itertools import pairwise

from remory.history.messages import Message, text_of
from remory.ledger.actions import Action
from remory.ledger.shell import Program, programs_in

_LONGEST_PATH = 4096
_ONCE_ONLY = {
    *("git push", "git commit", "git merge", "git rebase", "docker push", "npm publish"),
    *("cargo publish", "twine upload", "kubectl apply", "kubectl create", "kubectl delete"),
    *("terraform apply", "terraform destroy", "helm install", "helm upgrade", "helm uninstall"),
    *("sendmail", "mail", "dropdb", "createdb", "git stash", "git cherry-pick", "git revert"),
    *("sbatch", "podman push", "gem push", "pulumi up", "vercel deploy", "netlify deploy"),
}
# Their arguments may name a command that they do not run.
_EXPLAINERS = {"man", "help", "tldr", "whatis", "alias", "whereis"}
# These programs are once-only if one of these verbs is among their first arguments.
_TAKES_A_VERB = re.compile(
    r"gh .*|make|aws|gcloud|az|fly|npm run .*|python3?|rails|mix|pnpm|yarn|poetry|uv|npx"
)
_ONCE_ONLY_VERBS = {
    "create",
    "merge",
    "comment",
    "close",
    "delete",
    "deploy",
    "migrate",
    "publish",
    "release",
}
# An argument of curl or wget that names a writing method, or gives data to upload.
_SENDS_DATA = re.compile(
    r"(-X|--request=?)?(POST|PUT|PATCH|DELETE)|-d|-F|-T|--(data.*|json|form|post-data.*)", re.DOTALL
)
# Magentic-One's browser says where it is only in its result.
_PAGE_SHOWN = re.compile(r"screenshot of \[[^\n]{0,300}?\]\((https?://[^\s)]+)\)")


def effects_of(action: Action, result: Message) -> Iterator[Action]:
    """Yield what an action that worked has left behind. That may be the action itself."""
    if action.kind in ("write", "url", "action"):
        yield action
    elif action.kind == "lookup":
        page = _PAGE_SHOWN.search(text_of(result))
        if page:
            yield Action("url", page[1])
    elif action.kind == "command":
        yield from _command_effects(action)


def _command_effects(action: Action) -> Iterator[Action]:
    programs = programs_in(action.target)
    if any(is_once_only(program) for program in programs):
        yield action
    else:
        for program in programs:
            for url in _fetched_urls(program):
                yield Action("url", url)

    for program, folder in with_folders(programs, action.folder):
        for file in changed_files(program):
            path = posixpath.normpath(posixpath.join(folder, file)) if folder else file
            yield Action("write", path)


def with_folders(programs: list[Program], folder: str) -> Iterator[tuple[Program, str]]:
    """Yield each program of a command that starts in `folder`, with the folder that it runs in."""
    for program in programs:
        if program.name == "cd" and program.arguments:
            folder = posixpath.join(folder, program.arguments[0])[:_LONGEST_PATH]
        yield program, folder


def must_not_repeat(action: Action) -> bool:
    """Tell whether doing the action twice may do harm, as with a push or a payment."""
    if action.kind == "command":
        return any(is_once_only(program) for program in programs_in(action.target))
    return action.kind == "action" and not action.is_delegation and not action.edits_open_file


def is_once_only(program: Program) -> bool:
    if _only_shows(program):
        return False
    if _fetched_urls(program):
        return any(_SENDS_DATA.fullmatch(word) for word in program.arguments)
    if program.name in _ONCE_ONLY or _hands_on_once_only(program):
        return True
    first_arguments = program.arguments[:3]
    # In `python runtests.py delete`, the verb is the name of a test.
    runs_tests = any(word.endswith(("test", "tests.py")) for word in first_arguments[:2])
    if runs_tests and program.name.startswith("python"):
        return False
    has_verb = any(word in _ONCE_ONLY_VERBS for word in first_arguments)
    return has_verb and bool(_TAKES_A_VERB.fullmatch(program.name))


def _hands_on_once_only(program: Program) -> bool:
    """Recognise a wrapper that no list has, as in `with-retries 3 git push`."""
    is_git = program.name.startswith("git ")
    takes_text = program.only_reads or program.name in _EXPLAINERS or is_git
    if takes_text and not any(word.startswith("-exec") for word in program.arguments):
        return False
    return any(" ".join(pair) in _ONCE_ONLY for pair in pairwise(program.arguments))


def _only_shows(program: Program) -> bool:
    """Tell whether the arguments ask for a dry run, for help or for a listing."""
    if program.name == "git push" and "-n" in program.arguments:
        return True
    if program.name == "git stash" and "show" in program.arguments:
        return True
    return any(
        word.startswith("--dry-run") or word in ("--help", "list", "view")
        for word in program.arguments
    )


def _fetched_urls(program: Program) -> list[str]:
    if program.name not in ("curl", "wget"):
        return []
    return [word for word in program.arguments if word.startswith(("http://", "https://"))]


def changed_files(program: Program) -> list[str]:
    operands = [word for word in program.arguments if word and not word.startswith("-")]
    if program.edits_in_place:
        changed = program.operands_after_scripts
    elif program.name in ("rm", "touch", "tee", "mv"):
        changed = operands
    elif program.name == "cp":
        changed = operands[-1:]
    else:
        changed = []
    return [file for file in (*program.outputs, *changed) if _names_a_file(file)]


def _names_a_file(word: str) -> bool:
    """Rule out variables, placeholders, devices and folders."""
    return not word.startswith(("$", "{", "/dev/")) and not word.endswith((".", "/"))
