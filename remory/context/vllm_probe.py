"""Finding a memory's `ChatForm`, by putting candidates through the template as vLLM would."""

import re

from remory.context.render import Renderer
from remory.context.template import USER_FILLER
from remory.context.vllm import ChatForm
from remory.envelopes import MEMORY_HEADING, SUMMARY_HEADING, PromptLayout
from remory.errors import InvalidInputError
from remory.history.messages import Message

_ROWS = "remoryrows"


def find_chat_form(renderer: Renderer, layout: PromptLayout, summary: str) -> ChatForm:
    opening, closing = renderer.around_later_user_text()

    def within_turn(before_ids: tuple[int, ...], after_ids: tuple[int, ...], usual: str) -> tuple[str, str]:
        before, after = renderer.decode(before_ids), renderer.decode(after_ids)
        is_a_turn = before.startswith(opening) and after.endswith(closing)
        return (before.removeprefix(opening), after.removesuffix(closing)) if is_a_turn else (usual, "")

    heading, ending = within_turn(layout.summary_before, layout.summary_after, SUMMARY_HEADING)
    before, after = within_turn(layout.memory_before, layout.memory_after, MEMORY_HEADING)
    takes_parts = _takes_parts(renderer)
    special = (token.content for token in renderer.tokenizer.added_tokens_decoder.values() if token.special)
    form = ChatForm(
        template=renderer.template,
        around_summary=(heading, ending),
        around_rows=(before, after) if takes_parts else (before.removesuffix("\n"), after.removeprefix("\n")),
        shows_names=_written(renderer, [USER_FILLER | {"name": _ROWS}]) != _written(renderer, [USER_FILLER]),
        special_tokens=tuple(sorted({re.sub(r"\d+", "0", token) for token in special if len(token.strip()) > 1})),
    )
    prefix = renderer.prefix([USER_FILLER], [])
    envelopes, rows_at = layout.wrap(renderer.encode(form.as_text(summary)), 1)
    wanted = [prefix.ids + envelopes[:rows_at], envelopes[rows_at + 1 :] + prefix.ids_after([], for_reply=True)]
    # SentencePiece begins a text that is tokenised on its own, as the summary is, with a space.
    for candidate in (form, form.model_copy(update={"around_summary": (f"{heading} ", ending)})):
        turns = candidate.messages([USER_FILLER], [], summary, {"type": "text", "text": _ROWS}, [])
        if not takes_parts:
            turns[-1]["content"] = "\n".join(part["text"] for part in turns[-1]["content"])
        if [renderer.markup_ids(text) for text in _written(renderer, turns).rsplit(_ROWS, 1)] == wanted:
            return candidate
    return form.model_copy(update={"is_exact": False})


def _takes_parts(renderer: Renderer) -> bool:
    """vLLM hands a list of parts to a template that loops over them, and joins them itself for any other."""
    parts = [{"type": "text", "text": f"{_ROWS}{index}"} for index in range(2)]
    written = _written(renderer, [{"role": "user", "content": parts}])
    return bool(re.search(rf"{_ROWS}0\s*{_ROWS}1", written))


def _written(renderer: Renderer, turns: list[Message]) -> str:
    try:
        return renderer.write(turns)
    except InvalidInputError:
        return ""
