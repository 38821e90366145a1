// node-redis through the proxy, set up as docs/proxy.md says.
import assert from "node:assert/strict";
import { WatchError, createClient } from "redis";
import { UNLOCK, flashSale, port } from "./sale.js";

const client = await createClient({ socket: { host: "127.0.0.1", port }, disableOfflineQueue: true }).connect();
const other = await client.duplicate().connect();

await client.hSet("product", { name: "kettle" });
assert.deepEqual({ ...(await client.hGetAll("product")) }, { name: "kettle" });
assert.deepEqual(await client.multi().set("n", 1).incr("n").execAsPipeline(), ["OK", 2]);
assert.deepEqual(await client.multi().incr("n").zIncrBy("z", 1.5, "m").exec(), [3, 1.5]);

await client.watch("n");
await other.incr("n");
await assert.rejects(client.multi().incr("n").exec(), WatchError);

assert.equal(await client.set("lock", "me", { condition: "NX" }), "OK");
assert.equal(await other.set("lock", "you", { condition: "NX" }), null);
assert.equal(await client.evalSha(await client.scriptLoad(UNLOCK), { keys: ["lock"], arguments: ["me"] }), 1);

const popped = other.blPop("jobs", 4);
await client.rPush("jobs", "one");
assert.deepEqual(await popped, { key: "jobs", element: "one" });

const heard = new Promise<string>((resolve, reject) => {
  other.subscribe("news", resolve).then(() => client.publish("news", "hello")).catch(reject);
});
assert.equal(await heard, "hello");

await flashSale(() => client.decr("stock"));
await Promise.all([client.close(), other.close()]);
