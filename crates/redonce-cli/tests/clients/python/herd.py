"""Plain cache-aside on the port in its argument, for a crowd of threads that share one pool.

Each line of input names a key, and what its loader does: "stores", "forgets" or "dies". All the
threads then ask for that key at once. It prints how many loads they made.
"""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

CALLERS = 250

client = redis.Redis(
    host="127.0.0.1",
    port=int(sys.argv[1]),
    socket_timeout=60,
    socket_connect_timeout=60,
    retry=Retry(NoBackoff(), 0),
    max_connections=2 * CALLERS,
)
together = threading.Barrier(CALLERS)


def loads(key: str, loader: str) -> bool:
    together.wait()
    row = client.get(key)
    if row is not None:
        assert row == b"row", row
        return False
    time.sleep(0.3)
    if loader == "dies":
        os._exit(1)
    if loader == "stores":
        client.set(key, "row", ex=600)
    return True


if __name__ == "__main__":
    with ThreadPoolExecutor(CALLERS) as pool:
        for line in sys.stdin:
            key, loader = line.split()
            print(sum(pool.map(loads, [key] * CALLERS, [loader] * CALLERS)), flush=True)
