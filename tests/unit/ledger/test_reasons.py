import pytest

from remory.ledger.entries import build_ledger
from tests.unit.ledger.exchanges import run


@pytest.mark.parametrize(
    ("before", "error", "after"),
    [
        ("   Compiling a", "error[E0425]: cannot find `x`", "error: could not compile `a` due to 1 previous error"),
        ("# a", "./a.go:3:2: undefined: x", "FAIL a [build failed]"),
        ("[ERROR] COMPILATION ERROR :", "[ERROR] B.java:[3,8] cannot find symbol", "[ERROR] -> [Help 1]"),
        ("* What went wrong:", "Execution failed for task ':a'.", "BUILD FAILED in 2s"),
        ("Error: Build failed with 1 error:", 'error: Could not resolve "app.js"', "    at fail (main.js:14:15)"),
        ("", "a.rb:3:in `x': undefined method `y' for nil (NoMethodError)", "\tfrom a.rb:9"),
        ("", 'ERROR: relation "a" does not exist', "LINE 1: select * from a\n   ^"),
        ("/a.js", "3:1 error 'x' is not defined no-undef", "✖ 1 problem (1 error, 0 warnings)"),
        ("", "a.c:3:1: Fehler: »x« nicht deklariert", "make: *** [a] Fehler 1"),
        ("", "CONFLICT (content): Merge conflict in a", "Automatic merge failed; fix conflicts."),
        ("test_error_handling PASSED", "Segmentation fault (core dumped)", "Bye"),
        ("************* Module a", "a.py:1:1: F401 `os` imported but unused", "Found 1 error."),
        ("", "ld: a.o: undefined reference to `x'", "collect2: error: ld returned 1 exit status"),
        ("", "\u00d7 expected a semicolon", "  204 │ // Throws an error: no API key was found"),
        ("Traceback (most recent call last):", "BytesWarning: str() on bytes", ""),
    ],
)
def test_the_reason_is_the_real_errors_line(before, error, after):
    [entry] = build_ledger(run("make", f"{before}\n{error}\n{after}", exit_code=1))

    assert entry.reason == f"{error} (exit code 1)"


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        ("thread 'a' panicked at a.rs:2:5:\nno index\nnote: run with", "thread 'a' panicked at a.rs:2:5: no index"),
        ("These paths are ignored:\nbuild/app.js\nhint: Use -f.", "These paths are ignored: build/app.js"),
        ("╷\n│ Error: Invalid provider\n│   on a.tf line 3\n╵", "Error: Invalid provider"),
        ("\x1b[31merror\x1b[0m: no disk\nBye", "error: no disk"),
    ],
)
def test_the_reason_has_its_detail_and_no_decoration(output, reason):
    [entry] = build_ledger(run("make", output, exit_code=1))

    assert entry.reason == f"{reason} (exit code 1)"
