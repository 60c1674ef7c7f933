"""The shared stack's servers with a bucket and a Redis database of their own, where a test plays the worker."""

import secrets
from contextlib import contextmanager

import remory
from remory.jobs.queue import Queue
from remory.settings import ServiceSettings, WorkerSettings
from remory.store.bucket import Bucket
from worker.compaction.attempt import CompactionWork
from worker.connections import Connections
from worker.lanes import work_once


class IdleService:
    def __init__(self, stack, engine):
        own = {"redis_url": stack.redis_url(database=1), "s3_bucket": secrets.token_hex(8)}
        self.connection = stack.connection | own
        services = ServiceSettings(**self.connection)
        self.queue, self.bucket, self.engine = Queue(services), Bucket(services), engine
        self.queue.redis.flushdb()
        self.bucket.create_if_missing()

    @property
    def connections(self):
        return Connections(self.queue, self.bucket, self.engine)

    def client(self, **settings):
        return remory.Client(**self.connection | settings)

    def work(self, must_hand_back=lambda: False, **settings):
        """Whether there was a job to work on."""
        worker = WorkerSettings(**{"summary_source": "extractive"} | settings)
        return work_once(
            self.queue, worker, lambda job: CompactionWork(job, self.connections, worker, must_hand_back, False)
        )

    def depth(self):
        return sum(each.jobs for each in self.queue.depths())

    def objects(self):
        return list(self.bucket.keys(""))


@contextmanager
def frozen_engine(stack):
    processes = [each for each in stack.processes() if "triton" in each.name() or "plain_engine" in str(each.cmdline())]
    try:
        for each in processes:
            each.suspend()
        yield
    finally:
        for each in processes:
            each.resume()
