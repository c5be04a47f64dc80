// Pi Durable with each tool behind the worker's gate. A gate that cannot be reached throws, so the tool does not run.
// The argument is the package's package.json. A line of input is a prompt, or null to close; an empty line answers it.
import { appendFileSync, readFileSync } from "node:fs";
import { request } from "node:http";
import { registerHooks } from "node:module";
import { pathToFileURL } from "node:url";
import { lines, openStorage } from "./pi_durable_storage.mjs";

// Packages are found from where Pi Durable is installed, not from this file.
const parentURL = pathToFileURL(process.argv[2]).href;
registerHooks({
  resolve: (name, from, next) => next(name, from.parentURL === import.meta.url ? { ...from, parentURL } : from),
});
const load = (name) => import(`@earendil-works/${name}`);
const { BACKGROUND_CONTEXT: context } = await load("chord/context");
const { createModels, createProvider } = await load("pi-ai/models");
const { createRegistry, defineExtension, defineTool, Harness, MemoryStorage, section } = await load("pi-durable");
const { NodeExecutionEnv } = await load("pi-durable/env/node");
const { CodingTools } = await load("pi-durable/tools");

const bridge = JSON.parse(readFileSync(`${process.env.HOME}/bridge.json`, "utf8"));

// Not fetch, which gives up after five minutes.
const post = (path, body) =>
  new Promise((resolve, reject) => {
    const options = { method: "POST", headers: { authorization: `Bearer ${bridge.token}` } };
    const sent = request(bridge.url + path, options, (response) =>
      response.toArray().then((parts) => resolve(JSON.parse(Buffer.concat(parts)))).catch(reject),
    );
    sent.on("error", reject).end(JSON.stringify(body));
  });

const shown = (api, { output, diagnostics = [] }) =>
  [
    output?.map((part) => part.text ?? "(an image)").join("\n") ?? api.retainedOutput().text,
    ...diagnostics.map((each) => each.message),
  ]
    .filter(Boolean)
    .join("\n");

// Structured output is for tools that call tools. There are none, and a skipped call would not have it.
const gated = ({ structuredOutputSchema, ...tool }) =>
  defineTool({
    ...tool,
    async execute(args, api, context) {
      // To the id of a call of the Responses API, Pi adds that of its item.
      const id = bridge.provider === "openai" ? api.callId.split("|")[0] : api.callId;
      const gate = await post("/gate", { id });
      if (gate.run !== true) return { output: [{ type: "text", text: gate.text }], isError: gate.is_error };
      try {
        const { structuredOutput, ...result } = await tool.execute(args, api, context);
        // It would send empty text, which some servers refuse.
        if (!shown(api, result)) result.output = [{ type: "text", text: "(no output)" }];
        await post("/report", { id, text: shown(api, result), is_error: Boolean(result.isError) });
        return result;
      } catch (error) {
        const text = shown(api, { diagnostics: [{ message: String(error?.message ?? error) }] });
        await post("/report", { id, text, is_error: true });
        throw error;
      }
    },
  });

async function proxy() {
  const [api, factory, path] = {
    anthropic: ["anthropic-messages", "anthropicMessagesApi", ""],
    openai: ["openai-responses", "openAIResponsesApi", "/v1"],
    "openai-chat": ["openai-completions", "openAICompletionsApi", "/v1"],
  }[bridge.provider];
  const model = {
    id: bridge.model,
    name: bridge.model,
    api,
    provider: "proxy",
    baseUrl: bridge.url + path,
    reasoning: false,
    input: ["text", "image"],
    cost: { input: 0, output: 0, cacheRead: 0, cacheWrite: 0 },
    contextWindow: 128000,
    maxTokens: 16384,
    compat: bridge.provider === "openai-chat" ? { supportsStore: false } : undefined,
  };
  return createProvider({
    id: "proxy",
    auth: { apiKey: { name: "The worker's proxy", resolve: async () => ({ auth: { apiKey: bridge.token } }) } },
    models: [model],
    api: (await load(`pi-ai/api/${api}.lazy`))[factory](),
  });
}

const models = createModels();
models.setProvider(await proxy());
const registry = createRegistry();
const tools = new Map([...CodingTools.tools, ...bridge.tools].map((tool) => [tool.name, gated(tool)]));
const sections = [section("cwd", () => process.cwd())];
registry.install(defineExtension({ name: "durable-world", tools: [...tools.values()], sections }));

const commits = `${process.env.HOME}/commits.jsonl`;
const history = readFileSync(commits, "utf8").split("\n").filter(Boolean);
const storage = openStorage(MemoryStorage, history, (line) => appendFileSync(commits, `${line}\n`));
const settings = {
  // The worker does the retrying, and the streaming. A summary in the background would race the turn's own requests.
  retry: { enabled: false },
  progress: { partialIntervalMs: 3_600_000, outputIntervalMs: 3_600_000 },
  compaction: { backgroundTokens: 0 },
};
const env = () => new NodeExecutionEnv({ cwd: process.cwd() });
const harness = await Harness.open(storage, { models, registry, settings, env }, context);
const root = await harness.root(context);
const model = { provider: "proxy", modelId: bridge.model };
await root.configure({ model, instructions: bridge.instructions || null }, context);

for await (const line of lines(process.stdin)) {
  const content = JSON.parse(line);
  if (content === null) {
    await harness.close(context);
  } else {
    const settled = await (await root.submit({ type: "input", content }, context)).wait(context);
    // The worker has the model's responses, and judges by them whether the turn was answered.
    if (settled.status !== "done") console.error(JSON.stringify(settled));
  }
  process.stdout.write("\n");
}
