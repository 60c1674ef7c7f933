"""A Celery task that only notes when it ran."""

import os
import time

from celery import Celery
from redis import Redis

URL = os.environ["BARE_CELERY_URL"]
app = Celery(broker=URL)
app.conf.update(task_acks_late=True, worker_prefetch_multiplier=1)
redis = Redis.from_url(URL)


@app.task(name="note")
def note() -> None:
    redis.rpush("ended", time.time())
