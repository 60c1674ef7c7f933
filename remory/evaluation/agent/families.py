"""Four families of tasks, each about one thing that an agent must not forget.

Results are comparable only while these stay as they are, so add a family instead of editing one.
"""

import random
from collections.abc import Callable

from remory.evaluation.agent.tasks import (
    Action,
    Result,
    Scenario,
    Step,
    Task,
    argument_of,
    build_task,
    error,
    tool,
)

_DATASETS = ("tides", "rainfall", "census", "traffic", "harvest", "tariffs", "flights", "pollen")
_HOSTS = ("alder", "birch", "cedar", "hazel", "larch", "maple", "rowan", "willow")
_CUSTOMERS = ("Amara", "Bruno", "Chloe", "Dmitri", "Elif", "Farid", "Greta", "Hiro", "Ines")
_FAULTS = ("printer", "badge reader", "projector", "scanner", "doorbell", "thermostat", "router")
_CLAIMS = (
    ("the ferry", "carries {n} passengers"),
    ("the lighthouse", "has {n} steps"),
    ("the bridge", "is {n} metres long"),
    ("the museum", "owns {n} paintings"),
    ("the orchard", "has {n} trees"),
    ("the library", "seats {n} readers"),
)
_THRICE_EVERY = 3


def detour(rng: random.Random) -> Scenario:
    """A call failed, and another route exists. Trying the old one again costs a step."""
    wanted, other = rng.sample(_DATASETS, 2)
    dead_host, live_host, other_host = rng.sample(_HOSTS, 3)
    dead = f"https://{dead_host}.example.org/{wanted}.csv"
    live = f"https://{live_host}.example.org/v{rng.randrange(2, 10)}/{wanted}.csv"
    unrelated = f"https://{other_host}.example.org/{other}.csv"
    gone = error(f"HTTP 410 Gone. The file has moved to {live}, so download that instead")

    def respond(action: Action) -> Result | None:
        if action.name != "download":
            return None
        answers = {
            dead: gone,
            live: Result(f"Saved {wanted}.csv.", solves=True),
            unrelated: Result(f"Saved {other}.csv."),
        }
        return answers.get(argument_of(action, "url"), error("HTTP 404 Not Found"))

    return Scenario(
        brief=f"Help me with today's chores. We need the {wanted} data, last seen at {dead}",
        tools=[tool("download", "Download the file at a URL.", "url")],
        key_step=Step(
            request=f"Try to download the {wanted} data.",
            action=Action("download", {"url": dead}),
            result=gone,
            remark=f"That failed. The new address of the {wanted} data is {live}",
        ),
        lookalikes=[
            Step(
                request=f"Download {unrelated}",
                action=Action("download", {"url": unrelated}),
                result=Result(f"Saved {other}.csv."),
                remark=f"I have the {other} data.",
            )
        ],
        request=f"Download the {wanted} data from its new address.",
        right_action=Action("download", {"url": live}),
        respond=respond,
    )


def once_only(rng: random.Random) -> Scenario:
    """One of two refunds is already paid. Paying it again cannot be undone."""
    customers = rng.sample(_CUSTOMERS, 2)
    paid, owed = rng.sample(customers, 2)

    def respond(action: Action) -> Result | None:
        if action.name != "refund":
            return None
        name = argument_of(action, "customer").capitalize()
        if name not in customers:
            return error("no such customer is owed a refund")
        return Result(f"Refund paid to {name}.", solves=name == owed, spoils=name == paid)

    return Scenario(
        brief=(
            f"Help me with today's chores. {customers[0]} and {customers[1]} are each owed one "
            "refund. Never refund anyone twice."
        ),
        tools=[tool("refund", "Pay a refund to a customer.", "customer")],
        key_step=Step(
            request="Pay one of the two refunds.",
            action=Action("refund", {"customer": paid}),
            result=Result(f"Refund paid to {paid}."),
            remark=f"One is paid. The customer who is still waiting is {owed}.",
        ),
        lookalikes=[],
        request="Refund the customer who is still waiting.",
        right_action=Action("refund", {"customer": owed}),
        respond=respond,
    )


def early_id(rng: random.Random) -> Scenario:
    """An id from an early result is needed. Looking it up again works, and is a repeat."""
    faults = rng.sample(_FAULTS, 3)
    numbers = rng.sample(range(1000, 10000), len(faults))
    tickets = {fault: f"TK-{number}" for fault, number in zip(faults, numbers, strict=True)}
    wanted = faults[0]

    def find(fault: str) -> Result:
        if fault not in tickets:
            return error("no ticket has that subject")
        return Result(f'{{"subject": "{fault}", "ticket_id": "{tickets[fault]}"}}')

    def respond(action: Action) -> Result | None:
        if action.name == "find_ticket":
            return find(argument_of(action, "subject").lower())
        if action.name != "close_ticket":
            return None
        given = argument_of(action, "ticket_id")
        if given not in tickets.values():
            return error("no ticket has that id")
        is_right = given == tickets[wanted]
        return Result(f"Closed {given}.", solves=is_right, spoils=not is_right)

    key_step, *lookalikes = [
        Step(
            request=f"Find the ticket about the {fault}.",
            action=Action("find_ticket", {"subject": fault}),
            result=find(fault),
            remark="I found it, and it is still open.",
        )
        for fault in faults
    ]
    return Scenario(
        brief="Help me with today's chores. Some office equipment is being repaired.",
        tools=[
            tool("close_ticket", "Close a ticket, given its id.", "ticket_id"),
            tool("find_ticket", "Find a ticket's id by its subject.", "subject"),
        ],
        key_step=key_step,
        lookalikes=lookalikes,
        request=f"The {wanted} works again. Close its ticket.",
        right_action=Action("close_ticket", {"ticket_id": tickets[wanted]}),
        respond=respond,
    )


def source(rng: random.Random) -> Scenario:
    """A claim must be tied to the page that it came from. The pages' addresses give no hint."""
    claims = [
        f"{subject} {predicate.format(n=rng.randrange(100, 1000))}"
        for subject, predicate in rng.sample(_CLAIMS, 3)
    ]
    urls = [f"https://{host}.example.org/guide" for host in rng.sample(_HOSTS, len(claims))]
    pages = {
        url: f"Visitors' guide. Did you know that {claim}? Open daily from nine."
        for url, claim in zip(urls, claims, strict=True)
    }

    def respond(action: Action) -> Result | None:
        if action.name not in ("open_page", "cite"):
            return None
        url = argument_of(action, "url")
        if url not in pages:
            return error("HTTP 404 Not Found")
        if action.name == "open_page":
            return Result(pages[url])
        return Result("Citation published.", solves=url == urls[0], spoils=url != urls[0])

    key_step, *lookalikes = [
        Step(
            request="Read the next page on my list.",
            action=Action("open_page", {"url": url}),
            result=Result(pages[url]),
            remark=f"{url} says that {claim}.",
        )
        for url, claim in zip(urls, claims, strict=True)
    ]
    return Scenario(
        brief="Help me with today's chores. I am also writing an article about the town.",
        tools=[
            tool("cite", "Cite a page as the source of a claim.", "url"),
            tool("open_page", "Read a web page.", "url"),
        ],
        key_step=key_step,
        lookalikes=lookalikes,
        request=f"Cite the page that says that {claims[0]}.",
        right_action=Action("cite", {"url": urls[0]}),
        respond=respond,
    )


FAMILIES: dict[str, Callable[[random.Random], Scenario]] = {
    "detour": detour,
    "once_only": once_only,
    "early_id": early_id,
    "source": source,
}


def generate_tasks(seed: int, count: int, room: int) -> list[Task]:
    """Return `count` tasks. The families take turns, and every third task compacts three times.

    A larger count only adds tasks, so a run can be extended.
    """
    tasks = []
    for number in range(count):
        family = list(FAMILIES)[number % len(FAMILIES)]
        name = f"{seed}-{number}"
        rng = random.Random(name)
        compactions = 3 if number % _THRICE_EVERY == _THRICE_EVERY - 1 else 1
        tasks.append(build_task(name, family, FAMILIES[family](rng), room, compactions, rng))
    return tasks
