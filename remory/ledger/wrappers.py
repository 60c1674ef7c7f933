"""Seeing through the programs that only run another one, such as `sudo`, `timeout` and `ssh`."""

import re
from typing import NamedTuple


class _Wrapper(NamedTuple):
    valued_options: str = ""
    """The options that take the next word as their value, with spaces between them."""
    num_operands: int = 0
    """The words between the options and the command, such as a host or a duration."""


_CONTAINER = _Wrapper("-e --env --env-file -u --user -w --workdir --index", 1)
_NEW_CONTAINER = _Wrapper(
    f"{_CONTAINER.valued_options} -v --volume -p --publish --name --network --entrypoint"
    " --mount --platform --gpus -m --memory --cpus -l --label",
    1,
)
_WRAPPERS = {
    **dict.fromkeys(("do", "then", "else", "elif", "if", "while", "until", "!", "{"), _Wrapper()),
    **dict.fromkeys(("nohup", "setsid", "exec", "command", "unbuffer", "chronic"), _Wrapper()),
    **dict.fromkeys(("poetry run", "pipenv run", "pdm run", "bundle exec"), _Wrapper()),
    **dict.fromkeys(("docker exec", "podman exec", "docker-compose exec"), _CONTAINER),
    **dict.fromkeys(("docker run", "podman run", "docker compose run"), _NEW_CONTAINER),
    "docker compose exec": _CONTAINER,
    "kubectl exec": _Wrapper("-n --namespace -c --container --context", 1),
    "sudo": _Wrapper("-u -g -h -p -C -D -R -T -U --user --group --chdir"),
    "doas": _Wrapper("-u -C"),
    "runuser": _Wrapper("-u -g"),
    "gosu": _Wrapper("", 1),
    "chroot": _Wrapper("", 1),
    "env": _Wrapper("-u -C --unset --chdir"),
    "time": _Wrapper("-f -o"),
    "timeout": _Wrapper("-k -s --kill-after --signal", 1),
    "gtimeout": _Wrapper("-k -s --kill-after --signal", 1),
    "nice": _Wrapper("-n --adjustment"),
    "ionice": _Wrapper("-c -n"),
    "taskset": _Wrapper("", 1),
    "stdbuf": _Wrapper("-i -o -e"),
    "flock": _Wrapper("-w -E --timeout", 1),
    "xargs": _Wrapper("-I -n -P -L -d -a -s -E"),
    "xvfb-run": _Wrapper("-s -n"),
    "sshpass": _Wrapper("-p -f"),
    "ssh": _Wrapper("-p -i -l -o -F -J -L -R -D -b -c -E -S -W", 1),
    "uv run": _Wrapper("--with --python -p --project --directory --extra --group"),
    "conda run": _Wrapper("-n -p --name --prefix"),
    "direnv exec": _Wrapper("", 1),
}
_LONGEST_NAME = 3
_SHELLS = {"bash", "sh", "zsh", "dash", "ksh", "fish", "su", "pwsh", "powershell", "cmd"}
_SCRIPT_OPTION = re.compile(r"-[a-z]{0,4}c|--command|-Command|/[cC]")
_VARIABLE = re.compile(r"\w+=")


def without_wrappers(words: list[str]) -> list[str] | str:
    """Return the words of the program that really runs, or the script that a shell is given."""
    at = 0
    while at < len(words):
        name = words[at].rpartition("/")[2]
        if _VARIABLE.match(words[at]) or words[at].startswith("-"):
            at += 1
        elif name in _SHELLS:
            return _script_in(words[at:]) or words[at:]
        elif name == "eval":
            return " ".join(words[at + 1 :])
        else:
            start = _command_start(name, words, at)
            if start is None or start >= len(words):
                break
            if name == "ssh":
                # The other host's shell splits the words anew.
                is_quoted = " " in words[start]
                if is_quoted:
                    return " ".join(words[start:])
            at = start
    return words[at:]


def _script_in(words: list[str]) -> str:
    for at, word in enumerate(words[:-1]):
        if _SCRIPT_OPTION.fullmatch(word):
            script = words[at + 1 :]
            return " ".join(script) if word.startswith(("/", "-C")) else script[0]
    return ""


def _command_start(name: str, words: list[str], at: int) -> int | None:
    """Return where the wrapped command starts, or None if the word at `at` is no wrapper."""
    if name == "command" and words[at + 1 : at + 2] == ["-v"]:
        return None
    for length in range(1, _LONGEST_NAME + 1):
        wrapper = _WRAPPERS.get(" ".join([name, *words[at + 1 : at + length]]))
        if wrapper:
            return _after_arguments(wrapper, words, at + length)
    return None


def _after_arguments(wrapper: _Wrapper, words: list[str], at: int) -> int:
    valued_options = wrapper.valued_options.split()
    num_operands = wrapper.num_operands
    while at < len(words):
        if words[at] in valued_options:
            at += 1
        elif not words[at].startswith("-"):
            if not num_operands:
                break
            num_operands -= 1
        at += 1
    return at
