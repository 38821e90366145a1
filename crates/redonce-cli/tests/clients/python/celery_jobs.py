"""A Celery app with its defaults, on REDIS_URL. As a program, it has a worker do one job."""

import os

from celery import Celery

app = Celery("celery_jobs", broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])


@app.task(name="double")
def double(number: int) -> int:
    return 2 * number


if __name__ == "__main__":
    assert double.delay(21).get(timeout=90) == 42
