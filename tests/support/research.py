"""A history with one fact buried in it, and a model that researches it by rote."""

import json
import re

from tests.support.endpoint import completion
from tests.support.histories import call, calls, history, result, steps

FACT = "The ferry was cancelled because a gale closed berth QX-7."
FACT_AT = 63
OPENINGS = {"Write a memo": "memo", "Plan a search": "plan", "Answer a question": "findings", "Judge": "reflection"}


def voyage(num_steps=60, fact=FACT):
    return [*history(30), calls(call("h", "harbour status")), result("h", fact), *steps(30, num_steps)]


def role_of(prompt):
    return next(role for opening, role in OPENINGS.items() if prompt.startswith(opening))


def page_with(prompt, text):
    pages = re.split(r"^Page (\d+) \(memo", prompt, flags=re.MULTILINE)
    return next((int(number) for number, page in zip(pages[1::2], pages[2::2], strict=True) if text in page), None)


def by_rote(prompt, **overrides):
    page = page_with(prompt, FACT)
    found = {"answer": "A gale.", "sources": [{"page": page, "quote": "a gale closed berth QX-7"}]}
    replies = {
        "memo": "Invoices were checked.",
        "plan": {"keywords": ["ferry"]},
        "findings": {"answer": "", "sources": []} if page is None else found,
        "reflection": {"enough": "A gale." in prompt, "missing": []},
    }
    reply = (replies | overrides)[role_of(prompt)]
    return reply if isinstance(reply, str) else json.dumps(reply)


def prompt_of(request):
    return request["messages"][0]["content"]


def served_by_rote(**overrides):
    return lambda request: completion(by_rote(prompt_of(request), **overrides))
