// ioredis through the proxy, set up as docs/proxy.md says.
import assert from "node:assert/strict";
import { once } from "node:events";
import { Redis } from "ioredis";
import { UNLOCK, flashSale, port } from "./sale.js";

const client: Redis = new Redis({
  host: "127.0.0.1",
  port,
  commandTimeout: 5000,
  autoResendUnfulfilledCommands: false,
  maxRetriesPerRequest: 0,
});
const other: Redis = client.duplicate();

await client.hset("product", { name: "kettle" });
assert.deepEqual({ ...(await client.hgetall("product")) }, { name: "kettle" });
assert.deepEqual(await client.pipeline().set("n", 1).incr("n").exec(), [[null, "OK"], [null, 2]]);
assert.deepEqual(await client.multi().incr("n").get("n").exec(), [[null, 3], [null, "3"]]);

await client.watch("n");
await other.incr("n");
assert.equal(await client.multi().incr("n").exec(), null);

assert.equal(await client.set("lock", "me", "PX", 30000, "NX"), "OK");
assert.equal(await other.set("lock", "you", "PX", 30000, "NX"), null);
assert.equal(await client.eval(UNLOCK, 1, "lock", "me"), 1);

const popped = other.blpop("jobs", 4);
await client.rpush("jobs", "one");
assert.deepEqual(await popped, ["jobs", "one"]);

await other.subscribe("news");
const heard = once(other, "message");
await client.publish("news", "hello");
assert.deepEqual(await heard, ["news", "hello"]);

await flashSale(() => client.decr("stock"));
await Promise.all([client.quit(), other.quit()]);
