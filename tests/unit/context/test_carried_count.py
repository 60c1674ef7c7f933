import pytest

from remory.context.budget import Budget, Counted
from tests.support.contexts import renderer
from tests.support.histories import assistant, call, calls, history, result, user
from tests.support.tokenizers import TEMPLATES

OLD = [*history(3), assistant("Done."), user("More."), calls(call("x", "ls"))]
NEW = [*OLD, result("x", "a.py"), user("And?"), user("Well?"), assistant("Nothing.")]
PICTURE = user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo1"}}])
LARGE = 1_000_000


def tokens(messages, template="tools", counted=None):
    actor = renderer(template)
    return Budget(2000, messages, [], actor, actor.derive_layout(), counted).history_tokens


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("num_old", range(len(OLD) - 2, len(NEW) + 1))
def test_a_very_long_history_is_counted_from_the_last_count(template, num_old):
    added = tokens(NEW, template) - tokens(NEW[:num_old], template)

    assert tokens(NEW, template, Counted(num_old, LARGE)) == LARGE + added


def test_a_shorter_history_and_one_with_a_new_image_are_counted_whole():
    assert tokens(NEW, counted=Counted(len(OLD), 7000)) == tokens(NEW)
    assert tokens([*NEW, PICTURE], counted=Counted(len(OLD), LARGE)) == tokens([*NEW, PICTURE])


def test_earlier_reasoning_is_counted_anew_once_the_user_speaks():
    thought = [*history(1), assistant("<think>Hm.</think>Done."), *NEW[2:]]

    assert tokens(thought, counted=Counted(len(thought) - 3, LARGE)) == tokens(thought)
