// Arguments: the check, the storage module, Pi Durable's folder, the folder of `expect`. It prints its findings as JSON.
// Each connection to the socket names a run, and takes its lease from whoever had it.
import { createRequire } from "node:module";
import { connect } from "node:net";

const [check, module, folder, expectFolder] = process.argv.slice(2);
const { connectStorage } = await import(module);
const { MemoryStorage } = await import(`${folder}/dist/index.js`);
const { createExpectAssertions, createStorageConformance } = await import(`${folder}/dist/testing/index.js`);
const { expect } = createRequire(import.meta.url)(expectFolder);

const sockets = [];
function open(run) {
  sockets.push(connect("/run/world.sock"));
  sockets.at(-1).write(`${run}\n`);
  return connectStorage(MemoryStorage, sockets.at(-1));
}

/** After each commit it forgets everything, and has only what the World gives back. */
async function forgetful(run) {
  let storage = await open(run);
  const commit = async (...args) => {
    const result = await storage.commit(...args);
    storage = await open(run);
    return result;
  };
  return new Proxy({}, { get: (_, name) => (name === "commit" ? commit : storage[name]?.bind(storage)) });
}

async function conformance(opener) {
  let runs = 0;
  const withStorage = async (use) => use(await opener(`case-${runs++}`));
  const outcomes = {};
  const assertions = createExpectAssertions((actual) => expect(actual));
  for (const each of createStorageConformance({ assertions, withStorage })) {
    outcomes[each.name] = await each.run().then(() => "passed", (error) => error.stack);
  }
  return outcomes;
}

async function fencing() {
  const text = "é\u2028\ud800\n".repeat(50_000);
  const commit = (storage, ...writes) => storage.commit([writes], () => {}, {}).then(({ kind }) => kind, () => "failed");
  const entry = (id) => ({ type: "entry", value: { id, conversationId: 1, kind: "note", data: text } });
  const stale = await open("run");
  const commits = [await commit(stale, { type: "conversation", value: { id: 1 } }, entry(2))];
  const holder = await open("run");
  commits.push(await commit(stale, entry(3)), await commit(stale, entry(4)), await commit(holder, entry(5)));
  const has = async (storage, id) => (await storage.entry(id, {}))?.entry.data === text;
  const next = await open("run");
  return { commits, stale: await has(stale, 3), kept: await Promise.all([2, 3, 4, 5].map((id) => has(next, id))) };
}

const checks = { plain: () => conformance(open), forgetful: () => conformance(forgetful), fencing };
console.log(JSON.stringify(await checks[check]()));
for (const socket of sockets) socket.destroy();
