"""Recognising a conversation that names no session, by the history that it extends.

Redis holds each conversation's *tip*: a hash of its history as of its last call. A call takes over
the tip that it extends and leaves a later one. So only one of two branches can go on with a
session, and the other gets a new one. If Redis has lost a tip, S3 finds a session that compacted.
"""

import secrets
import time
from contextlib import suppress
from functools import partial
from itertools import islice

from remory.autocompact.history import History
from remory.autocompact.versions import Versions
from remory.context.fold import message_gist
from remory.errors import CorruptDataError
from remory.hashing import hash_json
from remory.history.messages import Message, text_of
from remory.history.turns import split_system
from remory.jobs.connection import translated_errors
from remory.jobs.log import JobLog
from remory.store.session import Session
from remory.tenant import Tenant

_TIP_LIFE_S = 86_400
_TIPS_TRIED = 128
"""Two for each of the last turns, since an agent may take some turns elsewhere."""
_STORED_SESSIONS_TRIED = 16
_LAST_SECOND = 0xFFFFFFFF

# A tip is a hash of sessions, by their system prompt's hash. Several agents may share a transcript,
# so a session is taken over under another system prompt only by a history with a further reply.
#
# The same holds for the shorter of a first call's two tips, which are the whole call and the call
# up to its last reply: runs may share example turns, and differ only after them. Until its second
# call, the key that marks a session as having a tip lists these two.
#
# KEYS: the tip to leave, and then the tips that the history extends, the whole history's first.
# ARGV: the tips' life, the prefix of the marks' keys, and the system prompt's hash.
_TAKE_OVER = """
local function leave(tip, session)
  local entries = redis.call('HGETALL', tip)
  for at = 1, #entries, 2 do
    if entries[at + 1] == session then redis.call('HDEL', tip, entries[at]) end
  end
end

for index = 2, #KEYS do
  local has_moved_on = index > 2 and KEYS[index] ~= KEYS[1]
  local session = redis.call('HGET', KEYS[index], ARGV[3])
  session = session or (has_moved_on and redis.call('HVALS', KEYS[index])[1])
  if session then
    local first_tips = redis.call('GET', ARGV[2] .. session) or ''
    if first_tips == '' or has_moved_on then
      for tip in string.gmatch(first_tips, '%S+') do leave(tip, session) end
      leave(KEYS[index], session)
      redis.call('HSET', KEYS[1], ARGV[3], session)
      redis.call('EXPIRE', KEYS[1], ARGV[1])
      redis.call('SET', ARGV[2] .. session, '', 'EX', ARGV[1])
      return session
    elseif index == 2 then
      return session
    end
  end
end
"""


class Conversation:
    """One call's history. Its tips leave out the system prompt, which may change on every call."""

    def __init__(self, tenant: Tenant, given: History) -> None:
        self._tenant = tenant
        self._given = given
        system, messages = split_system(given.messages)
        self._system = hash_json([text_of(message) for message in system])[:16]
        chain = _gist_chain(messages)
        self._family = f"auto-{chain[min(1, len(messages))][:10]}-"
        """What the ids of all conversations with this first message begin with."""
        self._replies = [at for at, each in enumerate(messages) if each["role"] == "assistant"]
        self._chain = chain
        # The tip ends at the last reply, since some agents add a reminder that they later drop.
        self._tip = self._tip_key(self._replies[-1] + 1 if self._replies else len(messages))
        self._whole = self._tip_key(len(messages))

    def go_on(self) -> str | None:
        """Return the session whose tip this call extends, and move that tip."""
        lengths = [length for at in reversed(self._replies) for length in (at + 1, at)]
        keys = [self._tip, self._whole, *map(self._tip_key, lengths[:_TIPS_TRIED])]
        arguments = [str(_TIP_LIFE_S), self._has_tip_key(""), self._system]
        with translated_errors():
            found = self._tenant.queue.redis.eval(_TAKE_OVER, len(keys), *keys, *arguments)
        return str(found) if found else None

    def stored_session(self, versions: Versions) -> str | None:
        """Return the newest session in S3 whose last submitted history this one extends."""
        if not self._replies:
            return None
        tenant = self._tenant
        folders = tenant.bucket.folders(tenant.folder + self._family)
        for folder in islice(folders, _STORED_SESSIONS_TRIED):
            with suppress(CorruptDataError):
                session = Session.at(tenant.bucket, tenant.name, folder)
                job = JobLog.latest(session) if session else None
                if job is None:
                    continue
                submitted = job.request().history
                if submitted.count > len(self._given.messages):
                    continue
                # The second test allows for another system prompt, and may read a whole history.
                find = partial(versions.find, tenant, job.session.id, self._given)
                if self._given.begins_with(submitted) or find().begins_with(submitted):
                    return job.session.id
        return None

    def new_session(self) -> str:
        # The time counts down, so that S3 lists a family's newest sessions first.
        return f"{self._family}{_LAST_SECOND - int(time.time()):08x}{secrets.token_hex(4)}"

    def claim(self, session: str) -> bool:
        """Give a session its first tip. Return False if another branch is going on with it."""
        with translated_errors():
            redis = self._tenant.queue.redis
            tips = f"{self._tip} {self._whole}"
            if not redis.set(self._has_tip_key(session), tips, ex=_TIP_LIFE_S, nx=True):
                return False
            with redis.pipeline() as together:
                # The shorter tip may be that of a branch which is going on.
                together.hsetnx(self._tip, self._system, session)
                together.hset(self._whole, self._system, session)
                together.expire(self._tip, _TIP_LIFE_S)
                together.expire(self._whole, _TIP_LIFE_S)
                together.execute()
        return True

    def _tip_key(self, length: int) -> str:
        return f"remory:tip:{self._tenant.folder}{self._chain[length][:32]}"

    def _has_tip_key(self, session: str) -> str:
        return f"remory:has-tip:{self._tenant.folder}{session}"


def _gist_chain(messages: list[Message]) -> list[str]:
    """Hash each prefix by its gists, since agents drop old reasoning and other fields."""
    chain = [""]
    for message in messages:
        chain.append(hash_json([chain[-1], message_gist(message)]))
    return chain
