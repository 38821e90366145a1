"""redis-py through the proxy, set up as docs/proxy.md says. Arguments: the protocol, the port."""

import sys
from concurrent.futures import ThreadPoolExecutor

import redis
from redis.backoff import NoBackoff
from redis.client import Pipeline
from redis.retry import Retry

STOCK = 2000


def connect(protocol: int, port: int) -> redis.Redis:
    return redis.Redis(
        host="127.0.0.1",
        port=port,
        socket_timeout=5,
        retry=Retry(NoBackoff(), 0),
        protocol=protocol,
        decode_responses=True,
    )


def features(client: redis.Redis) -> None:
    client.hset("product", mapping={"name": "kettle", "cents": 1999})
    assert client.hgetall("product") == {"name": "kettle", "cents": "1999"}

    for atomic in (False, True):
        pipe = client.pipeline(transaction=atomic)
        pipe.set("n", 1)
        pipe.incr("n")
        pipe.zincrby(f"z{atomic}", 1.5, "m")
        assert pipe.execute() == [True, 2, 1.5]

    def double(watching: Pipeline) -> None:
        current = int(str(watching.get("n")))
        watching.multi()
        watching.set("n", current * 2)

    client.transaction(double, "n")
    assert client.register_script("return redis.call('incr', KEYS[1])")(keys=["n"]) == 5

    with client.lock("lock", timeout=30):
        assert not client.lock("lock").acquire(blocking=False)
    assert client.exists("lock") == 0

    with client.pubsub() as subscriber:
        subscriber.subscribe("news")
        assert subscriber.get_message(timeout=30) is not None
        assert client.publish("news", "hello") == 1
        message = subscriber.get_message(timeout=30)
        assert message is not None and message["data"] == "hello"

    with ThreadPoolExecutor() as pool:
        popped = pool.submit(client.blpop, ["jobs"], 4)
        client.rpush("jobs", "one")
        assert popped.result() in (["jobs", "one"], ("jobs", "one"))


def flash_sale(client: redis.Redis) -> None:
    with ThreadPoolExecutor(20) as pool:
        left = set(pool.map(lambda _: client.decr("stock"), range(STOCK)))
    assert left == set(range(STOCK))


if __name__ == "__main__":
    shop = connect(int(sys.argv[1]), int(sys.argv[2]))
    features(shop)
    flash_sale(shop)
