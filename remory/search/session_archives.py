"""Opening and searching sessions' archives, each with those of its sub-agents."""

from functools import partial

from remory.history.estimate import CountTokens, estimate_tokens
from remory.history.messages import Message
from remory.search.archive import Archive, ArchiveCache
from remory.search.ranking import Method
from remory.search.semantic import SearchResult, SemanticSearch
from remory.search.subagents import JoinedArchive
from remory.settings import ServiceSettings
from remory.store.records import Span, Subagent
from remory.store.session import Session
from remory.store.subagents import all_records


class SessionArchives:
    """Keeps the archives that were opened last. All the tenants of a process share it."""

    def __init__(self, settings: ServiceSettings) -> None:
        self._own = ArchiveCache()
        # One search reads all of a session's sub-agents, which must not push out other sessions.
        self._of_subagents = ArchiveCache(max_archives=1000)
        self._semantic_search = SemanticSearch(settings)

    def stored(self, session: Session, history: Span) -> JoinedArchive:
        read_history = partial(session.read_history, history)
        own = self._own.get(session.prefix, history.cache_key, read_history)
        return self._joined(session, own)

    def at_hand(self, session: Session, history: list[Message], name: str) -> JoinedArchive:
        """Open a history that S3 may not have yet. Its `name` must change whenever it does."""
        own = self._own.get(f"{session.prefix}at-hand", name, lambda: history)
        return self._joined(session, own)

    def search(
        self,
        session: Session,
        archive: JoinedArchive,
        query: object,
        budget: int,
        method: Method | None = None,
        count: CountTokens = estimate_tokens,
    ) -> SearchResult:
        found = self._semantic_search.search(session, archive.own, query, budget, method, count)
        if method == "recency":
            return found
        return found._replace(hits=archive.with_subagents_hits(found.hits, query, budget, count))

    def _joined(self, session: Session, own: Archive) -> JoinedArchive:
        def load(subagent: Subagent) -> Archive:
            history = subagent.history
            name = f"{session.keys.subagents}{subagent.number}"
            read_history = partial(session.read_history, history)
            return self._of_subagents.get(name, history.cache_key, read_history)

        return JoinedArchive(own, all_records(session), load)
