"""What a successful call leaves behind that an agent should not redo: files, visits and once-only actions."""

import posixpath
import re
from collections.abc import Iterator

from remory.history.messages import Message, text_of
from remory.ledger.actions import Action
from remory.ledger.shell import Program, programs_in

_LONGEST_PATH = 4096
_ONCE_ONLY = {
    *("git push", "git commit", "git merge", "git rebase", "docker push", "npm publish", "cargo publish"),
    *("twine upload", "kubectl apply", "kubectl create", "kubectl delete", "terraform apply", "terraform destroy"),
    *("helm install", "helm upgrade", "helm uninstall", "sendmail", "mail", "dropdb", "createdb"),
}
_ONCE_ONLY_WORDS = {"create", "merge", "comment", "close", "delete", "deploy", "migrate", "publish", "release"}
_TAKES_SUCH_WORDS = re.compile(r"gh .*|make|aws|gcloud|az|fly|npm run .*|python3?|rails|mix")
_SENDS_DATA = re.compile(
    r"(-X|--request=?)?(POST|PUT|PATCH|DELETE)|-d|-F|-T|--(data.*|json|form|post-data.*)", re.DOTALL
)
# Magentic-One's browser says where it is only in its result.
_PAGE_SHOWN = re.compile(r"screenshot of \[[^\n]{0,300}?\]\((https?://[^\s)]+)\)")


def effects_of(action: Action, result: Message) -> Iterator[Action]:
    if action.kind in ("write", "url", "action"):
        yield action
    elif action.kind == "lookup" and (page := _PAGE_SHOWN.search(text_of(result))):
        yield Action("url", page[1])
    elif action.kind == "command":
        programs = programs_in(action.target)
        if any(map(_is_once_only, programs)):
            yield action
        else:
            yield from (Action("url", url) for program in programs for url in _urls(program))
        folder = action.folder
        for program in programs:
            if program.name == "cd" and program.arguments:
                folder = posixpath.join(folder, program.arguments[0])[:_LONGEST_PATH]
            for file in _changed_files(program):
                yield Action("write", posixpath.normpath(posixpath.join(folder, file)) if folder else file)


def _is_once_only(program: Program) -> bool:
    if any(word.startswith("--dry-run") or word in ("--help", "list", "view") for word in program.arguments):
        return False
    if program.name == "git push" and "-n" in program.arguments:
        return False
    if _urls(program):
        return any(map(_SENDS_DATA.fullmatch, program.arguments))
    takes_words = _TAKES_SUCH_WORDS.fullmatch(program.name)
    return program.name in _ONCE_ONLY or bool(takes_words and _ONCE_ONLY_WORDS.intersection(program.arguments[:3]))


def _urls(program: Program) -> list[str]:
    fetches = program.name in ("curl", "wget")
    return [word for word in program.arguments if fetches and word.startswith(("http://", "https://"))]


def _changed_files(program: Program) -> list[str]:
    named = [word for word in program.arguments if word and word[0] != "-"]
    if program.name == "sed" and any(word.startswith(("-i", "--in-place")) for word in program.arguments):
        changed = named[max(1, program.arguments.count("-e")) :]
    elif program.name in ("rm", "touch", "tee", "mv"):
        changed = named
    else:
        changed = named[-1:] if program.name == "cp" else []
    files = (*program.outputs, *changed)
    return [file for file in files if not file.startswith(("$", "{", "/dev/")) and not file.endswith((".", "/"))]
