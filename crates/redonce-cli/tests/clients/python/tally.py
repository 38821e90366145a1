"""A job that counts its own runs, on DIRECT_URL."""

import os
from functools import cache

from redis import Redis


@cache
def direct() -> Redis:
    return Redis.from_url(os.environ["DIRECT_URL"])


def count(job: int) -> None:
    direct().hincrby("done", str(job), 1)
