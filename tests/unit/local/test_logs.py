import json

import pytest

from remory.local.logs import cause_in


def triton_log(error):
    """As Triton writes it: each message a JSON string, and then a table that repeats the error."""
    failure = f"{error}\n\nAt:\n  /app/remory/engine/loading.py(40): load_encoder\n"
    lines = [
        'I1226 13:11:30.000000 7 server.cc:100] "starting"',
        f"I1226 13:11:34.915333 7 pb_stub.cc:366] {json.dumps(f'Failed to initialize Python stub: {failure}')}",
        f"E1226 13:11:35.083784 7 backend_model.cc:692] {json.dumps(f'ERROR: Failed to create instance: {failure}')}",
        "| compactor | 1 | UNAVAILABLE: Internal: RuntimeError: cut off by the table |",
        "error: creating server: Internal - failed to load all models",
    ]
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (triton_log('ConfigError: "C:\\new" is no folder'), 'ConfigError: "C:\\new" is no folder'),
        (triton_log("ConfigError: two\nlines"), "ConfigError: two\nlines"),
        (triton_log("RuntimeError: out of memory"), "Failed to initialize Python stub: RuntimeError: out of memory"),
        ('Traceback (most recent call last):\n  File "a.py"\nKeyError: 1\nOSError: no space\n', "OSError: no space"),
        ("Traceback\nremory.errors.ConfigError: REMORY_DEVICE: no GPU\n", "ConfigError: REMORY_DEVICE: no GPU"),
        ("Killed\n", "Killed"),
        ("", "it wrote nothing"),
    ],
)
def test_a_failed_start_is_explained_by_its_error_without_a_traceback(tmp_path, log, cause):
    (tmp_path / "log").write_text(log)

    assert cause_in(tmp_path / "log") == cause
