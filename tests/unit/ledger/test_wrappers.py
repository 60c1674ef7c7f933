import pytest

from remory.ledger.entries import build_ledger
from tests.unit.ledger.exchanges import listed, run


@pytest.mark.parametrize(
    "command",
    [
        "sudo -u x git push",
        "sudo -iu x git push",
        "timeout 1h git push",
        "timeout -s KILL 30 git push",
        "env -i A=1 git push",
        "env -S 'git push'",
        "nice -n 5 git push",
        "sudo -E -u x timeout 5m nice git -C a push",
        "echo a | xargs -I{} git push {}",
        "bash -c 'git push'",
        'bash -lc "cd a && git push"',
        "su - x -c 'git push'",
        "flock /tmp/lock -c 'git push'",
        "ssh web1 git push",
        "ssh -p 22 web1 'cd a; git push'",
        "ssh web1 <<'EOF'\ngit push\nEOF",
        "sudo bash <<EOF\ngit push\nEOF",
        "docker exec -it app git push",
        "(cd a && git push)",
        "for remote in a b; do git push $remote; done",
        "out=$(git push)",
        'out="$(git push 2>&1)"',
        "out=`git push`",
        "find . -name .git -execdir git push \\;",
        "/usr/bin/git.exe push",
        "with-retries 3 git push",
        "aws-vault exec prod -- terraform apply",
        "python -m twine upload dist/a.whl",
        "pnpm publish",
    ],
)
def test_a_wrapper_does_not_hide_a_once_only_action(command):
    [entry] = build_ledger(run(command, exit_code=0))

    assert (entry.status, entry.target, entry.is_once_only) == ("done", command, True)


@pytest.mark.parametrize(
    "command",
    [
        "echo git push",
        "grep -r 'git push' .",
        "man git push",
        "command -v mail",
        "git log -- git push",
        "cat <<EOF\ngit push\nEOF",
        "bash notes.sh <<EOF\ngit push\nEOF",
        "sudo git push --dry-run",
        "git stash list",
        "python tests/runtests.py delete",
    ],
)
def test_naming_an_action_is_not_doing_it(command):
    assert build_ledger(run(command, exit_code=0)) == []


def test_a_wrapper_does_not_hide_a_changed_file():
    assert listed(run("sudo -iu x timeout 9 sed -i 1d a.py", exit_code=0), "done") == ["a.py"]
