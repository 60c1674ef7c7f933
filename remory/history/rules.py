"""Telling a standing rule from other things that a user says. It only decides what is dropped last."""

import re

LONGEST_RULE = 200
_RULE = re.compile(
    r"\b(never|always|must|(?<!\bI )(do not|don['\u2019]t)|avoid|from now on|going forward|make sure|remember|no matter"
    r"|under no|not allowed|off.limits|forbidden|only use|stop \w+ing"
    r"|nunca|siempre|sempre|jamais|toujours|niemals|immer)\b"
    r"|(^|[.!,] |please )(use|leave|keep|prefer|stick)\b|不要|禁止|必须|务必|絶対|必ず|ないで",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s|(?<=\u3002)|\n")


def is_rule(text: str) -> bool:
    return bool(_RULE.search(text))


def rules_in(text: str, most_characters: int) -> list[str]:
    """Its first sentences that read like rules."""
    rules: dict[str, None] = {}
    for sentence in map(str.strip, _SENTENCE_END.split(text)):
        if sentence not in rules and len(sentence) <= min(LONGEST_RULE, most_characters) and is_rule(sentence):
            rules[sentence] = None
            most_characters -= len(sentence)
    return list(rules)
