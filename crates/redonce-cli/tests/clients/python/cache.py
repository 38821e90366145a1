"""A cache on REDIS_URL that falls back to its database on a connection error, and on no other.

For each line of input it serves a round of requests, and prints where their answers came from.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

REQUESTS = 200

client = redis.Redis.from_url(os.environ["REDIS_URL"], retry=Retry(NoBackoff(), 0))


def serve(product: int) -> str:
    try:
        if client.get(f"product:{product}") is None:
            client.set(f"product:{product}", "row", ex=600)
        return "cache"
    except redis.ConnectionError:
        return "database"
    except redis.RedisError:
        return "failed"


if __name__ == "__main__":
    with ThreadPoolExecutor(50) as pool:
        for _ in sys.stdin:
            sources = list(pool.map(serve, range(REQUESTS)))
            counts = (f"{sources.count(source)} {source}" for source in sorted(set(sources)))
            print(", ".join(counts), flush=True)
