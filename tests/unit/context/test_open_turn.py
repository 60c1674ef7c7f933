"""What still holds while the agent works on a request: its image, and the mode that it is in."""

import pytest

from remory.history.messages import has_media
from tests.support.contexts import check_context, plan
from tests.support.histories import assistant, history, user
from tests.support.notes import chatter, context_of, tool

PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
REQUEST = user([{"type": "text", "text": "Match this mockup."}, PICTURE])


@pytest.mark.parametrize(
    ("tokens", "ending", "is_kept"),
    [(6000, [], True), (1200, [], False), (6000, [assistant("It matches.")], False)],
)
def test_the_requests_image_is_kept_until_it_is_answered_if_it_fits(tokens, ending, is_kept):
    work = tool("z", "read_file", "body {}", path="a.css")
    messages = [*history(0), *chatter(45), assistant("Ready."), REQUEST, *work, *ending]

    context = check_context(messages, *plan(messages, tokens, summary=None, rows=0))

    assert any(has_media(message) for message in context) == is_kept


@pytest.mark.parametrize(
    ("name", "output", "holds"),
    [
        ("switch_mode", "Switched to code mode.", False),
        ("ExitPlanMode", "The plan was approved.", False),
        ("ExitPlanMode", "The user doesn't want to proceed with this tool use.", True),
    ],
)
def test_a_mode_holds_until_a_call_has_really_left_it(name, output, holds):
    notice = user("<system-reminder>Plan mode is active. Change nothing.</system-reminder>\nLook into it.")

    text = context_of([assistant("Ready."), notice, *tool("a", name, output), *chatter(25)])

    assert ("Plan mode is active" in text) == holds
