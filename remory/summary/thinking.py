"""Taking a model's marked reasoning out of its reply."""

import re

from remory.history.messages import valid_unicode

_NAME = (
    r"(?:\w+:)?(?:think(?:ing)?|thoughts?|(?:redacted_)?reasoning|reason|reflection|analysis"
    r"|scratch_?pad|(?:inner|internal)_monologue|thought_process|chain_of_thought|思考)"
)
_MARKERS = (
    (rf"<(?P<tag>{_NAME})(?: [^<>\n]{{0,80}})?>", r"</(?P=tag)>"),
    # In lower case, `[analysis]` may be a heading.
    (r"\[(?P<word>think(?:ing)?|(?-i:THOUGHTS?|REASONING))\]", r"\[/(?P=word)\]"),
    (rf"\[(?P<closed>{_NAME})\](?=.*\[/(?P=closed)\])", r"\[/(?P=closed)\]"),
    (r"◁think▷", r"◁/think▷"),
    (rf"<\|(?:begin_of_|start_)?{_NAME}(?:_start)?\|>", rf"<\|(?:end_of_|end_|/)?{_NAME}\w*\|>"),
    (r"<\|channel>thought", r"<channel\|>"),
    (rf"```{_NAME}\n", r"```"),
    (r"Thinking\.\.\.\n", r"\.\.\.done thinking\."),
    # Harmony's channels, as they are and as a server gives them without their special tokens.
    (
        r"(?:<\|start\|>assistant)?<\|channel\|>analysis",
        r"(?=(?:<\|start\|>assistant[^<]{0,80})?<\|channel\|>)",
    ),
    (r"(?-i:analysis(?=[A-Z]))", r"assistantfinal|(?=assistantcommentary)"),
)
# A thought runs to its closing marker, or to the end of a text that never closes it.
_THOUGHT = re.compile(
    "|".join(rf"\s*{opening}.*?(?:{closing}|\Z)" for opening, closing in _MARKERS),
    re.DOTALL | re.IGNORECASE,
)
_FINAL_CHANNEL = re.compile(
    r"\s*(?:<\|start\|>assistant)?<\|channel\|>final[^\n]{0,40}?<\|message\|>"
    r"(?P<answer>.*?)(?:<\|(?:return|end)\|>|\Z)",
    re.DOTALL,
)
_OPENED_BY_TEMPLATES = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<seed:think>", "</seed:think>"),
)


def answer_of(reply: str) -> str:
    """Return a model's reply without its reasoning."""
    for opening, closing in _OPENED_BY_TEMPLATES:
        before, closed, after = reply.partition(closing)
        # Some templates open the thought in the prompt, so that the reply only closes it.
        if closed and opening not in before:
            return without_thoughts(after)
    return without_thoughts(reply)


def without_thoughts(text: str) -> str:
    """Drop the thoughts that a text begins with. A marker further on is only being mentioned."""
    start = 0
    while thought := _THOUGHT.match(text, start):
        start = thought.end()
    final = _FINAL_CHANNEL.match(text, start)
    return valid_unicode(final["answer"] if final else text[start:]).strip()
