"""Progress that is redrawn by other means than a percentage and a carriage return."""

import pytest

from remory.history.terminal import as_displayed


@pytest.mark.parametrize(
    ("output", "shown"),
    [
        ("copying 1%\b\b2%\b\b3%\n", "copying 3%\n"),
        ("pull\nweb 1%\ndb 1%\n\x1b[2Aweb 9%\ndb 9%\n", "pull\nweb 9%\ndb 9%\n"),
        ("warning: slow\ndb 1%\n\x1b[2Aweb 9%\ndb 9%\n", "warning: slow\nweb 9%\ndb 9%\n"),
        ("  0 90k --:--:-- 0\r100 90k --:--:-- 31k\n", "100 90k --:--:-- 31k\n"),
    ],
)
def test_only_the_last_frame_is_kept(output, shown):
    assert as_displayed(output) == shown
