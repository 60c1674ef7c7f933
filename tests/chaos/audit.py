"""Holding what is stored, and what agents and readers were given, against what the workload submitted."""

from collections import Counter, defaultdict
from itertools import pairwise

from remory.client.memory import Memory, stored_memory_of
from remory.errors import CorruptDataError
from remory.history.chain import hash_chain
from remory.jobs.pending import pending_ids
from remory.model.tokens import to_array
from remory.store.keys import ROOT_PREFIX
from remory.store.memory import StoredMemory
from tests.chaos.histories import BUDGET


def unfinished_records(cluster):
    """The ids of the pending records in S3, and of the jobs in any of the queue's keys."""
    bucket, redis = cluster.bucket, cluster.redis
    ids = {each for folder in bucket.folders(ROOT_PREFIX) for each in pending_ids(bucket, folder)}
    for key in (*redis.keys("remory:jobs:*"), *redis.keys("remory:waiting:*")):
        ids.update(redis.zrange(key, 0, -1))
    return ids | set(redis.hkeys("remory:records"))


class Audit:
    """Each finding is a sentence in `lost`, `corrupt` or `duplicated`."""

    def __init__(self, reference):
        self._reference = reference
        self.lost, self.corrupt, self.duplicated = [], [], []
        self.outcomes, self.num_versions, self.num_reads = Counter(), 0, 0
        self.spans = []
        """When each job was accepted and when it ended. Lost jobs have none."""
        self._lost_ids = set()

    def check_run(self, cluster, workload):
        self.corrupt += workload.complaints
        fetched = defaultdict(list)
        for session, memory in workload.fetched:
            fetched[session, stored_memory_of(memory).session.generation].append(memory)
        for life in filter(lambda life: life.submissions, workload.lives):
            self.check_life(life, fetched.pop((life.session, life.stored.generation), []))
        self.corrupt += [f"{session}: a reader got a memory of another session" for session, _ in fetched]
        self.check_leftovers(cluster)

    def check_leftovers(self, cluster):
        left = [each for each in unfinished_records(cluster) if each.split("-")[1] not in self._lost_ids]
        self.corrupt += [f"{each} is still pending or queued" for each in left]

    def check_life(self, life, fetched=()):
        seen = [*fetched, *(each.memory for each in life.submissions if each.memory)]
        try:
            if life.deleted_at:
                self._check_deleted(life)
                memories = list({memory.version: memory for memory in seen}.values())
            else:
                manifests = life.stored.versions.newest_first()
                memories = [Memory(StoredMemory(life.stored, manifest)) for manifest in manifests]
            memories.sort(key=lambda memory: memory.version)
            if not life.deleted_at:
                self._check_jobs(life, [stored_memory_of(memory).manifest for memory in memories])
            self._check_versions(life, memories, seen)
        except CorruptDataError as error:
            self.corrupt.append(f"{life.session}: {error}")

    def _check_deleted(self, life):
        if left := list(life.stored.bucket.keys(life.stored.prefix)):
            self.corrupt.append(f"{life.session}: {len(left)} objects outlived its deletion, such as {left[0]}")
        for each in life.submissions:
            if (status := each.job.status()) != "cancelled":
                self._lose(each, f"is {status} after its session was deleted")
            self.outcomes["deleted"] += 1

    def _check_jobs(self, life, manifests):
        ends = self._last_states(life)
        numbers = [state.submission for state in ends.values()]
        if any(earlier >= later for earlier, later in pairwise(numbers)):
            self.corrupt.append(f"{life.session}: its submissions are numbered {numbers}")
        made = defaultdict(list)
        for manifest in manifests:
            made[manifest.job, manifest.submission].append(manifest.version)
        submissions = {manifest.version: manifest.submission for manifest in manifests}
        for each, state in ends.items():
            versions = made.pop((each.job.id, state.submission), [])
            if len(versions) > 1:
                self.duplicated.append(f"{each.job} made versions {versions} of one submission")
            self._check_end(each, state, versions, submissions)
        self.duplicated += [f"{life.session}: nobody asked for versions {versions}" for versions in made.values()]
        if any(earlier > later for earlier, later in pairwise(submissions.values())):
            self.corrupt.append(f"{life.session}: an older submission overtook a later one: {submissions}")
        wanted = [each.job.id for each in life.submissions if not each.is_cancelled][-1:]
        if [each.job for each in manifests[-1:]] != wanted and self._lost_ids.isdisjoint(wanted):
            self.corrupt.append(f"{life.session}: its newest version is not that of its last job")

    def _last_states(self, life):
        """For each submission, in the agent's order."""
        ends = {}
        for job_id in {each.job.id for each in life.submissions}:
            ours = [each for each in life.submissions if each.job.id == job_id]
            # The last state is enough for a job submitted once: a version of any other submission still shows.
            log = ours[0].job._log
            read = log.states() if len(ours) > 1 else [log.state()]
            states = list({state.submission: state for state in read}.values())
            if len(states) > len(ours):
                self.duplicated.append(f"{ours[0].job} was queued {len(states)} times, and asked for {len(ours)}")
            for each in ours[len(states) :]:
                self._lose(each, "was accepted and never queued")
            ends.update(zip(ours, states, strict=False))
        return {each: ends[each] for each in life.submissions if each in ends}

    def _check_end(self, submission, state, versions, submissions):
        self.outcomes[state.status] += 1
        if state.status in ("queued", "running", "failed"):
            self._lose(submission, f"is {state.status} at attempt {state.attempt}: {state.error}")
            return
        if state.status == "cancelled" and not submission.is_cancelled:
            self._lose(submission, "was cancelled, and not by its agent")
            return
        self.spans.append((submission.accepted_at, state.at.timestamp()))
        if submission.is_cancelled:
            is_right = state.status == "cancelled" and not versions
        elif state.status == "superseded":
            is_right = not versions and submissions.get(state.version, 0) > state.submission
        else:
            is_right = state.version in versions
        if not is_right:
            self.corrupt.append(f"{submission.job} is {state.status} at version {state.version}, and made {versions}")
        given = submission.memory.version if submission.memory else None
        if submission.is_awaited and given != state.version:
            self.corrupt.append(f"{submission.job} gave its agent version {given}, and ended at {state.version}")

    def _check_versions(self, life, memories, seen):
        requests = {each.job.id: each.request for each in life.submissions}
        numbers, jobs = [each.version for each in memories], [stored_memory_of(each).manifest.job for each in memories]
        if numbers != list(range(1, len(numbers) + 1)) or not set(jobs) <= set(requests):
            self.corrupt.append(f"{life.session}: has versions {numbers}, of jobs {jobs}")
            return
        expected = self._reference.versions(life.tenant, life.session, [requests[job] for job in jobs])
        for memory, wanted in zip(memories, expected, strict=True):
            wrong = _differences(life, memory, wanted)
            if (
                not life.deleted_at
                and life.stored.read_history(stored_memory_of(memory).manifest.history) != wanted.request.messages
            ):
                wrong.append("archive")
            if wrong:
                self.corrupt.append(f"{life.session}: version {memory.version} has the wrong {', '.join(wrong)}")
        stored = {memory.version: _content(memory) for memory in memories}
        for memory in seen:
            if _content(memory) != stored.get(memory.version):
                self.corrupt.append(f"{life.session}: a client got a version {memory.version} that is not stored")
        self.num_versions += len(memories)
        self.num_reads += len(seen)

    def _lose(self, submission, reason):
        self.lost.append(f"{submission.job} {reason}")
        self._lost_ids.add(submission.job.id)


def _content(memory):
    return stored_memory_of(memory).manifest, memory.soft_tokens.tobytes()


def _differences(life, memory, expected):
    manifest, messages, end = stored_memory_of(memory).manifest, expected.request.messages, expected.fold.end
    chain, rows = hash_chain(messages), to_array(expected.soft.rows)
    is_right = {
        "owner": (manifest.tenant, manifest.session) == (life.tenant, life.session),
        "history": (manifest.history.count, manifest.history.chain) == (len(messages), chain[-1]),
        "cover": (manifest.covers.count, manifest.covers.chain) == (end, chain[end]),
        "tools": manifest.tools == expected.request.tools,
        "parent": manifest.parent == expected.parent,
        "fold": manifest.fold == expected.fold,
        "soft tokens": (memory.soft_tokens.shape, memory.soft_tokens.tobytes()) == (rows.shape, rows.tobytes()),
        "node depths": manifest.soft_tokens.node_depths == list(expected.soft.node_depths),
        "size": manifest.context_tokens == expected.context_tokens <= BUDGET,
    }
    return [part for part, holds in is_right.items() if not holds]
