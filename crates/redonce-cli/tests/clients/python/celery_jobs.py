"""A Celery app with its defaults, on REDIS_URL. As a program, it has a worker do one job,
or queues as many as its argument says."""

import os
import sys

import tally
from celery import Celery

app = Celery("celery_jobs", broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])


@app.task(name="double")
def double(number: int) -> int:
    return 2 * number


@app.task(name="count", ignore_result=True)
def count(job: int) -> None:
    tally.count(job)


if __name__ == "__main__" and len(sys.argv) > 1:
    for job in range(int(sys.argv[1])):
        count.delay(job)
elif __name__ == "__main__":
    assert double.delay(21).get(timeout=90) == 42
