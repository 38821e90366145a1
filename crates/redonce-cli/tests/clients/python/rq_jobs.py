"""Has an RQ worker on REDIS_URL do one job, or queues as many as its argument says."""

import os
import sys

from redis import Redis
from rq import Queue

# After an outage, the worker may sleep for longer than the usual socket timeout.
queue = Queue(connection=Redis.from_url(os.environ["REDIS_URL"], socket_timeout=100))

if __name__ == "__main__" and len(sys.argv) > 1:
    for number in range(int(sys.argv[1])):
        queue.enqueue("tally.count", number)
elif __name__ == "__main__":
    job = queue.enqueue("operator.mul", 2, 21)
    result = job.latest_result(timeout=90)
    assert result is not None and result.return_value == 42
