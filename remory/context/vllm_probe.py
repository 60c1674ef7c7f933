"""Finding a memory's `ChatForm`, by putting candidates through the template as vLLM would.

This module needs Jinja, which the base install lacks.
"""

import re

from remory.context.render import Renderer
from remory.context.template import USER_FILLER
from remory.context.vllm import ChatForm
from remory.envelopes import MEMORY_HEADING, SUMMARY_HEADING, PromptLayout
from remory.errors import InvalidInputError
from remory.history.messages import Message

_PROBE = "remoryrows"
"""A word to put through the template, mostly in place of the soft tokens."""


def find_chat_form(renderer: Renderer, layout: PromptLayout, summary: str) -> ChatForm:
    """Return the form whose messages vLLM turns into the very ids of the layout's envelopes.

    If there is none, return the likeliest form, with `is_exact` false.
    """
    takes_parts = _takes_parts(renderer)
    form = _likeliest_form(renderer, layout, takes_parts)

    prefix = renderer.prefix([USER_FILLER], [])
    envelopes, rows_at = layout.wrap(renderer.encode(form.as_text(summary)), 1)
    ids_before_rows = prefix.ids + envelopes[:rows_at]
    ids_after_rows = envelopes[rows_at + 1 :] + prefix.ids_after([], for_reply=True)

    # SentencePiece begins a text that is tokenised on its own, as the summary is, with a space.
    heading, ending = form.around_summary
    with_space = form.model_copy(update={"around_summary": (f"{heading} ", ending)})
    for candidate in (form, with_space):
        turns = candidate.messages([USER_FILLER], [], summary, {"type": "text", "text": _PROBE}, [])
        if not takes_parts:
            turns[-1]["content"] = "\n".join(part["text"] for part in turns[-1]["content"])
        around_rows = _prompt_text(renderer, turns).rsplit(_PROBE, 1)
        if [renderer.markup_ids(text) for text in around_rows] == [ids_before_rows, ids_after_rows]:
            return candidate
    return form.model_copy(update={"is_exact": False})


def _likeliest_form(renderer: Renderer, layout: PromptLayout, takes_parts: bool) -> ChatForm:
    opening, closing = renderer.around_later_user_text()

    def within_turn(
        before_ids: tuple[int, ...], after_ids: tuple[int, ...], usual_heading: str
    ) -> tuple[str, str]:
        """Return an envelope's two sides, without the markup that any user turn has."""
        before = renderer.decode(before_ids)
        after = renderer.decode(after_ids)
        if before.startswith(opening) and after.endswith(closing):
            return before.removeprefix(opening), after.removesuffix(closing)
        return usual_heading, ""

    before_rows, after_rows = within_turn(layout.memory_before, layout.memory_after, MEMORY_HEADING)
    if not takes_parts:
        # vLLM itself joins the parts with line breaks.
        before_rows = before_rows.removesuffix("\n")
        after_rows = after_rows.removeprefix("\n")
    return ChatForm(
        template=renderer.template,
        around_summary=within_turn(layout.summary_before, layout.summary_after, SUMMARY_HEADING),
        around_rows=(before_rows, after_rows),
        shows_names=_shows_names(renderer),
        special_tokens=_special_tokens(renderer),
    )


def _takes_parts(renderer: Renderer) -> bool:
    """Return whether the template loops over content parts. For any other, vLLM joins them."""
    parts = [{"type": "text", "text": f"{_PROBE}{index}"} for index in range(2)]
    prompt = _prompt_text(renderer, [{"role": "user", "content": parts}])
    return bool(re.search(rf"{_PROBE}0\s*{_PROBE}1", prompt))


def _shows_names(renderer: Renderer) -> bool:
    named = USER_FILLER | {"name": _PROBE}
    return _prompt_text(renderer, [named]) != _prompt_text(renderer, [USER_FILLER])


def _special_tokens(renderer: Renderer) -> tuple[str, ...]:
    """Return the special tokens' spellings, with a 0 in place of each number."""
    spellings = set()
    for token in renderer.tokenizer.added_tokens_decoder.values():
        if token.special and len(token.content.strip()) > 1:
            spellings.add(re.sub(r"\d+", "0", token.content))
    return tuple(sorted(spellings))


def _prompt_text(renderer: Renderer, turns: list[Message]) -> str:
    """Return the prompt for a reply, or nothing if the template refuses the turns."""
    try:
        return renderer.write(turns)
    except InvalidInputError:
        return ""
