"""The text that Stage I learns from."""

from remory.errors import InvalidInputError
from remory.history.turns import prefix_length
from remory.training.conversations import Conversation
from remory.training.example_builder import REFUSED, ExampleBuilder, masked, plain_text
from remory.training.examples import Example

_REPEAT = "\nRepeat the compressed text exactly."


def reconstructions(
    conversation: Conversation, builder: ExampleBuilder, max_passage: int | None = None
) -> list[Example]:
    """Return the paper's examples: all of the text, cut into passages to repeat."""
    before, request = builder.renderer.around_user_text(_REPEAT)
    messages = masked(conversation.messages)[prefix_length(conversation.messages) :]
    text = conversation.text or "\n".join(plain_text(message) for message in messages)
    # The context must hold the passage twice, and an end token.
    room = builder.context_limit - len(before) - len(request) - 1
    longest = min(max_passage or builder.lengths.max_history, room // 2)
    ids = builder.renderer.encode(text)
    passages = [ids[start : start + longest] for start in range(0, len(ids), longest)]
    return [
        Example(
            conversation=conversation,
            prefix_ids=before,
            history_ids=passage,
            continuation_ids=request,
            teacher_ids=passage + request,
            target_ids=[*passage, builder.config.layout.placeholder],
        )
        for passage in passages
    ]


def rendered(conversation: Conversation, builder: ExampleBuilder) -> list[int]:
    """Return all that could be folded of a conversation, as the encoder would read it."""
    if conversation.text:
        return builder.renderer.encode(conversation.text)
    messages = masked(builder.with_task_shortened(conversation.messages))
    start = prefix_length(messages)
    try:
        return builder.prefix(messages, conversation.tools).ids_after(messages[start:])
    except InvalidInputError:
        builder.skipped[REFUSED] += 1
        return []
