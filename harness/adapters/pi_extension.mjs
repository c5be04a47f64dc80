// Pi's tools, each behind the worker's gate. A gate that cannot be reached throws, so the tool does not run.
import { readFileSync } from "node:fs";
import { request } from "node:http";
import * as pi from "@earendil-works/pi-coding-agent";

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

const gated = (tool) => ({
  ...tool,
  async execute(own, ...rest) {
    // Over the Responses API, Pi joins the item's id to the call's.
    const [id] = own.split("|");
    const gate = await post("/gate", { id });
    if (gate.run !== true) {
      if (gate.is_error) throw new Error(gate.text);
      return { content: [{ type: "text", text: gate.text }], details: {} };
    }
    try {
      const result = await tool.execute(own, ...rest);
      const text = result.content.map((part) => part.text ?? "(an image)").join("\n");
      await post("/report", { id, text, is_error: Boolean(result.isError) });
      return result;
    } catch (error) {
      await post("/report", { id, text: String(error?.message ?? error), is_error: true });
      throw error;
    }
  },
});

export default function (api) {
  for (const name of ["Read", "Bash", "Edit", "Write"]) {
    api.registerTool(gated(pi[`create${name}ToolDefinition`](process.cwd())));
  }
  for (const tool of bridge.tools) api.registerTool(gated({ ...tool, label: tool.name }));
  api.on("before_agent_start", (event) => ({ systemPrompt: `${event.systemPrompt}\n\n${bridge.instructions}`.trim() }));
}
