"""A short run of `make chaos`. Its sessions are then damaged one by one, to show that the audit notices."""

import numpy as np
import pytest

from remory.jobs.pending import Pending
from remory.tensors import SOFT_TOKENS, save_tensors
from tests.chaos.audit import Audit
from tests.chaos.cluster import WORKERS
from tests.chaos.run import Options, prepared

KINDS = (
    "pool_child_killed",
    "frozen_then_resumed",
    "redis_restarted",
    "redis_emptied",
    "client_died",
    "session_deleted",
)
OPTIONS = Options(seed=1, jobs=60, sessions=15, faults=len(KINDS), kinds=KINDS)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with prepared(tmp_path_factory.mktemp("chaos"), OPTIONS) as run:
        yield run


@pytest.fixture(scope="module")
def summary(run):
    summary = run.execute()
    # They would mend some of the damage.
    for worker in WORKERS:
        run.cluster.kill(worker)
    return summary


@pytest.fixture(scope="module")
def unspoilt_lives(run, summary):
    return (life for life in run.workload.lives if not life.deleted_at and life.newest_version)


@pytest.fixture
def life(unspoilt_lives):
    life = next(unspoilt_lives)
    # What the agent was given would reveal the damage, and the stored data alone must.
    for each in life.submissions:
        each.memory, each.is_awaited = None, False
    return life


def audit_of(run, life):
    audit = Audit(run.reference)
    audit.check_life(life)
    return audit


def counts(audit):
    return {name: len(found) for name in ("lost", "corrupt", "duplicated") if (found := getattr(audit, name))}


def rewrite_newest(life, **changes):
    manifest = life.stored.versions.last().model_copy(update=changes)
    life.stored.bucket.mend(life.stored.versions.key(manifest.version), manifest.to_bytes())


def test_no_job_is_lost_corrupted_or_duplicated_under_faults(run, summary):
    assert (run.audit.lost, run.audit.corrupt, run.audit.duplicated) == ([], [], [])
    assert summary["jobs"] >= OPTIONS.jobs
    assert summary["faults"] == OPTIONS.faults
    assert summary["versions_checked"] >= summary["outcomes"]["done"] > 0


def test_a_tensor_changed_by_one_bit_and_hashed_again_is_corrupt(run, life):
    rows = run.workload.clients[life.tenant].fetch(life.session).soft_tokens.copy()
    rows.view(np.int32)[0, 0] ^= 1
    digest = life.stored.write_tensor(save_tensors({SOFT_TOKENS: rows}))
    rewrite_newest(life, soft_tokens=life.stored.versions.last().soft_tokens.model_copy(update={"sha256": digest}))

    audit = audit_of(run, life)

    assert counts(audit) == {"corrupt": 1}
    assert audit.corrupt[0].endswith("has the wrong soft tokens")


def test_a_second_version_of_one_submission_is_duplicated(run, life):
    newest = life.stored.versions.last()
    rewrite_newest(life, version=newest.version + 1)

    assert len(audit_of(run, life).duplicated) == 1


@pytest.mark.parametrize("status", ["running", "failed"])
def test_a_job_that_is_unfinished_or_failed_is_lost(run, life, status):
    life.submissions[-1].job._log.update(lambda state: state.then(status))

    assert counts(audit_of(run, life)) == {"lost": 1}


def test_objects_that_outlive_a_deletion_are_corrupt(run, summary):
    life = next(life for life in run.workload.lives if life.deleted_at)
    life.stored.write_tensor(b"left behind")

    assert counts(audit_of(run, life)) == {"corrupt": 1}


def test_a_pending_record_that_is_left_is_corrupt(run, life):
    log = life.submissions[-1].job._log
    Pending.of(log, log.state()).write(run.cluster.bucket)
    audit = Audit(run.reference)

    audit.check_leftovers(run.cluster)

    assert counts(audit) == {"corrupt": 1}
