"""Has an RQ worker on REDIS_URL do one job."""

import os

from redis import Redis
from rq import Queue

if __name__ == "__main__":
    job = Queue(connection=Redis.from_url(os.environ["REDIS_URL"])).enqueue("operator.mul", 2, 21)
    result = job.latest_result(timeout=90)
    assert result is not None and result.return_value == 42
