"""The demo's second half: what the actor can do with each of three prompts."""

import re
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import remory

ACTOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"  # The starter was trained for these weights.

# What the agent might say after the sample. The actor's predictions are compared on this text.
NEXT_STEP = (
    "The tests pass. month_bounds in billing/periods.py now takes the account's zone, "
    "so INV-2228 and INV-2229 move to April. "
    "Next I will add the Auckland case to tests/test_statements.py."
)
# A name or a number with parts, such as format_amount or 1320.50.
VALUE = re.compile(r"\w+(?:[-_./]\w+)+")
SHORTEST_CUE = 12  # In characters. With less of its line, not even the history says which is meant.
FULL, TEXT, MEMORY = "Full history", "Text alone", "Text + memory"


class Question(NamedTuple):
    cue: str
    """The start of a line in a tool's result."""
    ending: str
    """How that line goes on, to the end of a value."""


class Reader:
    """The actor after one prompt, from which it can go on any number of times."""

    def __init__(self, model: Any, tokenizer: Any, prompt: dict[str, Any]) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self.positions = prompt["inputs_embeds"].shape[1]
        output = model(**prompt, logits_to_keep=1)
        self._cache = output.cache
        self._first_logits = output.logits[0]

    def predict(self, ids: list[int]) -> torch.Tensor:
        """Return log-probabilities over the vocabulary for each of the ids, and for the next."""
        logits = self._model(torch.tensor([ids]), cache=self._cache).logits[0]
        self._cache.crop(-len(ids))
        return torch.cat([self._first_logits, logits]).log_softmax(dim=-1)

    def knows(self, question: Question) -> bool:
        """Tell whether the actor's likeliest token is the right one, all through the ending."""
        cue, ending = (self._tokenizer.encode(part) for part in question)
        likeliest: list[int] = self.predict(cue + ending).argmax(dim=-1).tolist()
        return bool(likeliest[len(cue) : -1] == ending)

    def complete(self, question: Question) -> str:
        """Return what the actor writes after the cue, in as many tokens as the ending has."""
        cue, ending = (self._tokenizer.encode(part) for part in question)
        written: list[int] = []
        for _ in ending:
            written.append(int(self.predict(cue + written)[-1].argmax()))
        return str(self._tokenizer.decode(written))


@torch.no_grad()
def compare(full: remory.Context, compacted: remory.Context) -> None:
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(ACTOR, revision=REVISION)
    model: Any = AutoModelForCausalLM.from_pretrained(ACTOR, revision=REVISION, dtype="float32")
    prompts = {
        FULL: full.for_transformers(model, tokenizer),
        TEXT: compacted.for_transformers(model, tokenizer, soft_tokens=False),
        MEMORY: compacted.for_transformers(model, tokenizer),
    }
    readers = {label: Reader(model, tokenizer, prompt) for label, prompt in prompts.items()}
    questions = lost_values(full, compacted)
    known = {label: set(filter(reader.knows, questions)) for label, reader in readers.items()}

    next_step = tokenizer.encode(NEXT_STEP)
    reference = readers[FULL].predict(next_step)
    print(f"{'':<15}{'Positions':>9}{'KL to full':>12}{'Lost values right':>19}")
    for label, reader in readers.items():
        log_probs = reader.predict(next_step)
        kl = (log_probs.exp() * (log_probs - reference)).sum(dim=-1).mean()
        right = f"{len(known[label])} of {len(questions)}"
        print(f"{label:<15}{reader.positions:>9,}{kl:>12.3f}{right:>19}", flush=True)

    from_rows = [each for each in questions if each in known[MEMORY] - known[TEXT]]
    missed = [each for each in questions if each not in known[MEMORY]]
    show("A value that the text lost, read out of the soft tokens", from_rows, readers)
    show("One that the soft tokens do not give", missed, readers)


def lost_values(full: remory.Context, compacted: remory.Context) -> list[Question]:
    """Return a question for each value of a tool's result that the compacted text lacks."""
    text = str(compacted.messages)
    results = [message["content"] for message in full.messages if message["role"] == "tool"]
    questions: dict[str, Question] = {}
    for line in "\n".join(results).splitlines():
        for value in VALUE.finditer(line):
            # Tokens are cut before a space or a sign, so the ending begins with that.
            cue = re.sub(r"\W+$", "", line[: value.start()])
            if value[0] not in text and len(cue.strip()) >= SHORTEST_CUE:
                questions.setdefault(value[0], Question(cue, line[len(cue) : value.end()]))
    return list(questions.values())


def show(title: str, questions: list[Question], readers: dict[str, Reader]) -> None:
    """Print the first of the questions, with what the actor writes with and without the memory."""
    if not questions:
        print(f"\n{title}: there is none.")
        return
    question = questions[0]
    print(f"\n{title}. After {question.cue.strip()!r}:")
    print(f"  {'The history':<15}{question.ending!r}")
    for label in (TEXT, MEMORY):
        print(f"  {label:<15}{readers[label].complete(question)!r}")
