"""Seeing through the programs that only run another one, such as `sudo`, `timeout` and `ssh`."""

import re
from typing import NamedTuple


class _Wrapper(NamedTuple):
    valued_options: str = ""
    """The options that take the next word as their value, with spaces between them."""
    num_operands: int = 0
    """The words between the options and the command, such as a host or a duration."""
    is_remote: bool = False
    """Whether its operand names another machine or a container."""


class Wrapped(NamedTuple):
    """What really runs: one program's words, or else a script that a shell is given."""

    words: list[str]
    script: str = ""
    host: str = ""
    """The machine or container that it runs in, if that is not the shell's own."""


_CONTAINER = _Wrapper("-e --env --env-file -u --user -w --workdir --index", 1, is_remote=True)
_NEW_CONTAINER = _Wrapper(
    f"{_CONTAINER.valued_options} -v --volume -p --publish --name --network --entrypoint"
    " --mount --platform --gpus -m --memory --cpus -l --label",
    1,
    is_remote=True,
)
_WRAPPERS = {
    **dict.fromkeys(("do", "then", "else", "elif", "if", "while", "until", "!", "{"), _Wrapper()),
    **dict.fromkeys(("nohup", "setsid", "exec", "command", "unbuffer", "chronic"), _Wrapper()),
    **dict.fromkeys(("poetry run", "pipenv run", "pdm run", "bundle exec"), _Wrapper()),
    **dict.fromkeys(("docker exec", "podman exec", "docker-compose exec"), _CONTAINER),
    **dict.fromkeys(("docker run", "podman run", "docker compose run"), _NEW_CONTAINER),
    "docker compose exec": _CONTAINER,
    "kubectl exec": _Wrapper("-n --namespace -c --container --context", 1, is_remote=True),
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
    "watch": _Wrapper("-n --interval"),
    "xargs": _Wrapper("-I -n -P -L -d -a -s -E"),
    "xvfb-run": _Wrapper("-s -n"),
    "sshpass": _Wrapper("-p -f"),
    "ssh": _Wrapper("-p -i -l -o -F -J -L -R -D -b -c -E -S -W", 1, is_remote=True),
    "uv run": _Wrapper("--with --python -p --project --directory --extra --group"),
    "conda run": _Wrapper("-n -p --name --prefix"),
    "direnv exec": _Wrapper("", 1),
}
_LONGEST_NAME = 3
_SHELLS = {"bash", "sh", "zsh", "dash", "ksh", "fish", "su", "pwsh", "powershell", "cmd", "script"}
# These hand a quoted command to a shell, which splits it into words again.
_SPLIT_ANEW = {"ssh", "env", "flock", "watch"}
_SCRIPT_OPTION = re.compile(r"-[a-z]{0,4}c|--command|-Command|/[cC]")
_VARIABLE = re.compile(r"\w+=")
_CAPTURED_OUTPUT = re.compile(r"\w+=\$\((.+)\)", re.DOTALL)
_JOINED_OPTIONS = re.compile(r"-[A-Za-z]{2,3}")


def without_wrappers(words: list[str]) -> Wrapped:
    """Return what a simple command really runs."""
    host = ""
    at = 0
    while at < len(words):
        name = program_name(words[at])
        captured = _CAPTURED_OUTPUT.fullmatch(words[at])
        if captured and at == len(words) - 1:
            return Wrapped([], captured[1], host)
        if _VARIABLE.match(words[at]) or words[at].startswith("-"):
            at += 1
            continue
        if name in _SHELLS:
            script = _script_in(words[at:])
            return Wrapped([] if script else words[at:], script, host)
        if name == "eval":
            return Wrapped([], " ".join(words[at + 1 :]), host)

        start, remote = _command_start(name, words, at)
        if start >= len(words):
            break
        host = remote or host
        if " " in words[start] and name in _SPLIT_ANEW:
            return Wrapped([], " ".join(words[start:]), host)
        at = start
    return Wrapped(words[at:], host=host)


def program_name(word: str) -> str:
    """Return `git` for `/usr/bin/git`, `git.exe` and `\\git`."""
    return word.rpartition("/")[2].removeprefix("\\").removesuffix(".exe")


def runs_its_input(words: list[str]) -> bool:
    """Tell whether a simple command takes its input for a script, as `bash` and `ssh host` do."""
    program = without_wrappers(words).words
    if not program:
        return False
    has_operand = any(not word.startswith("-") for word in program[1:])
    return program[0] == "ssh" or (program_name(program[0]) in _SHELLS and not has_operand)


def _script_in(words: list[str]) -> str:
    for at, word in enumerate(words[:-1]):
        if _SCRIPT_OPTION.fullmatch(word):
            script = words[at + 1 :]
            return " ".join(script) if word.startswith(("/", "-C")) else script[0]
    return ""


def _command_start(name: str, words: list[str], at: int) -> tuple[int, str]:
    """Return where the wrapped command starts, and the host that it runs on, if any.

    If the word at `at` is no wrapper, the start is past the last word.
    """
    only_looks_up = name == "command" and words[at + 1 : at + 2] == ["-v"]
    for length in range(1, _LONGEST_NAME + 1):
        wrapper = _WRAPPERS.get(" ".join([name, *words[at + 1 : at + length]]))
        if wrapper and not only_looks_up:
            start, operands = _after_arguments(wrapper, words, at + length)
            return start, " ".join(operands) if wrapper.is_remote else ""
    return len(words), ""


def _after_arguments(wrapper: _Wrapper, words: list[str], at: int) -> tuple[int, list[str]]:
    """Return the position after the wrapper's own arguments, and its operands."""
    valued_options = wrapper.valued_options.split()
    operands: list[str] = []
    while at < len(words):
        if _takes_a_value(words[at], valued_options):
            at += 1
        elif not words[at].startswith("-"):
            if len(operands) == wrapper.num_operands:
                break
            operands.append(words[at])
        at += 1
    return at, operands


def _takes_a_value(word: str, valued_options: list[str]) -> bool:
    """In `-iu`, the last letter takes the value. In `-ubo`, the first has it already."""
    if _JOINED_OPTIONS.fullmatch(word) and word[:2] not in valued_options:
        word = f"-{word[-1]}"
    return word in valued_options
