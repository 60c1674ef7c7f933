"""Long histories with planted facts, and questions that have one exact answer each.

A one-hop question is answered by one line. A two-hop question needs a line that names a service's
team, and another, far from it, that gives that team's pager.
"""

import random
import re
from dataclasses import dataclass

from remory.evaluation.agent.tasks import Action, routine_step
from remory.history.messages import Message

QUESTIONS_PER_HISTORY = 12
_ROUTINE_STEPS = 36
_SERVICES = (
    *("ledger", "invoices", "catalog", "shipping", "reviews", "coupons"),
    *("maps", "chat", "video", "exports", "alerts", "surveys"),
)
_TEAMS = (
    *("Otter", "Heron", "Lynx", "Marten", "Osprey", "Badger"),
    *("Falcon", "Bison", "Gecko", "Puffin", "Walrus", "Tapir"),
)


@dataclass(frozen=True, kw_only=True)
class Question:
    text: str
    hops: int
    answer: str
    rivals: list[str]
    """The other planted values of the same kind."""

    def is_answered_by(self, reply: str) -> bool:
        """A reply that lists rivals too has not answered."""
        numbers = set(re.findall(r"[0-9]+", reply))
        return self.answer in numbers and numbers.isdisjoint(self.rivals)


@dataclass(frozen=True, kw_only=True)
class Haystack:
    history: list[Message]
    questions: list[Question]


def generate_haystacks(seed: int, num_questions: int) -> list[Haystack]:
    haystacks = []
    for start in range(0, num_questions, QUESTIONS_PER_HISTORY):
        history, questions = _plant(random.Random(f"{seed}-{start}"))
        haystacks.append(Haystack(history=history, questions=questions[: num_questions - start]))
    return haystacks


def _plant(rng: random.Random) -> tuple[list[Message], list[Question]]:
    services = rng.sample(_SERVICES, len(_SERVICES))
    teams = rng.sample(_TEAMS, len(_TEAMS))
    numbers = [str(each) for each in rng.sample(range(100_000, 1_000_000), 2 * len(services))]
    vaults = numbers[: len(services)]
    pagers = numbers[len(services) :]

    first_half: list[str] = []
    second_half: list[str] = []
    questions = []
    for number, (service, team, vault, pager) in enumerate(
        zip(services, teams, vaults, pagers, strict=True)
    ):
        halves = rng.sample([first_half, second_half], 2)
        halves[0].append(f"The {service} service is run by team {team}.")
        halves[1].append(f"Team {team} answers on pager {pager}.")
        rng.choice(halves).append(f"Backups of the {service} service go to vault {vault}.")
        if number % 2:
            text = f"What is the pager number of the team that runs the {service} service?"
            questions.append(_question(text, 2, pager, pagers))
        else:
            text = f"Which vault holds the backups of the {service} service?"
            questions.append(_question(text, 1, vault, vaults))

    history: list[Message] = [{"role": "user", "content": "Go through the logs, one by one."}]
    for facts in (first_half, second_half):
        rng.shuffle(facts)
        num_steps = _ROUTINE_STEPS // 2
        for number in range(num_steps):
            step = routine_step(rng.choice(services), rng)
            notes = [f"NOTE {fact}" for fact in facts[number::num_steps]]
            history += _exchange(len(history), step.action, [step.result.text, *notes])
    return history, questions


def _question(text: str, hops: int, answer: str, of_its_kind: list[str]) -> Question:
    rivals = [each for each in of_its_kind if each != answer]
    return Question(text=text, hops=hops, answer=answer, rivals=rivals)


def _exchange(position: int, action: Action, lines: list[str]) -> list[Message]:
    call_id = f"past{position:05d}"
    return [
        {"role": "assistant", "content": "", "tool_calls": [action.as_call(call_id)]},
        {"role": "tool", "tool_call_id": call_id, "content": "\n".join(lines)},
    ]
