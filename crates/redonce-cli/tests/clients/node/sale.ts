import assert from "node:assert/strict";

const STOCK = 2000;
const WORKERS = 20;

export const port: number = Number(process.argv[2]);
export const UNLOCK = "if redis.call('get', KEYS[1]) == ARGV[1] then return redis.call('del', KEYS[1]) end";

/** Sells all the stock, and checks that no two buyers got the same reply. */
export async function flashSale(decrement: () => Promise<number>): Promise<void> {
  const left = new Set<number>();
  const buy = async (): Promise<void> => {
    for (let order = 0; order < STOCK / WORKERS; order++) {
      left.add(await decrement());
    }
  };
  await Promise.all(Array.from({ length: WORKERS }, buy));
  assert.equal(left.size, STOCK);
}
