from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from remory.history.checks import check_messages
from remory.langchain import _from_openai


def picture(url):
    return HumanMessage([{"type": "text", "text": "See:"}, {"type": "image_url", "image_url": {"url": url}}])


def test_messages_that_compaction_left_alone_are_the_agents_own_objects():
    call = {"id": "c1", "name": "run", "args": {"b": 1, "a": "é"}}
    originals = [HumanMessage("Go."), AIMessage("", tool_calls=[call], id="kept"), ToolMessage("ok", tool_call_id="c1")]

    sent = _from_openai(check_messages(originals), originals)

    assert list(map(id, sent)) == list(map(id, originals))


def test_messages_that_differ_only_in_their_images_are_told_apart():
    originals = [HumanMessage("Go."), picture("https://example.com/1.png"), picture("https://example.com/2.png")]

    assert _from_openai(check_messages(originals[:2]), originals)[1] is originals[1]


def test_a_message_whose_image_was_replaced_by_its_label_is_not_sent_with_the_image():
    originals = [HumanMessage("Go."), picture("https://example.com/1.png")]
    context = [{"role": "user", "content": "Go."}, {"role": "user", "content": "See:\n[image]"}]

    assert _from_openai(context, originals)[1].content == "See:\n[image]"
