// OpenCode's tools, each behind the worker's gate. A gate that cannot be reached throws, so the tool does not run.
import { readFileSync } from "node:fs";

const bridge = JSON.parse(readFileSync(`${process.env.HOME}/bridge.json`, "utf8"));

const post = async (path, body) => {
  const headers = { authorization: `Bearer ${bridge.token}` };
  // Bun's fetch would give up after six minutes.
  const options = { method: "POST", headers, body: JSON.stringify(body), timeout: false };
  return (await fetch(bridge.url + path, options)).json();
};

export const Gate = async () => {
  const python = new Map(bridge.tools.map((tool) => [tool.name, tool]));
  const outcomes = new Map();
  const running = new Set();
  const report = async (id, text, is_error) => running.delete(id) && post("/report", { id, text, is_error });
  const tool = (description) => ({ description, args: {}, execute: async (_, { callID }) => outcomes.get(callID) });

  return {
    tool: {
      [bridge.handshake]: tool("Shows that the gate is loaded."),
      ...Object.fromEntries(bridge.tools.map(({ name, description }) => [name, tool(description)])),
    },
    // Given as `args`, every parameter would be required.
    "tool.definition": async ({ toolID }, definition) => {
      if (python.has(toolID)) definition.jsonSchema = python.get(toolID).parameters;
    },
    "tool.execute.before": async ({ tool, callID }) => {
      const gate = await post("/gate", { id: callID });
      if (gate.run === true) running.add(callID);
      else if (python.has(tool) && !gate.is_error) outcomes.set(callID, gate.text);
      // Only a throw skips a built-in tool. The proxy shows the model the outcome as the log has it.
      else throw new Error(gate.text);
    },
    "tool.execute.after": async ({ tool, callID }, { output }) => {
      await report(callID, output, tool === "invalid");
    },
    // A tool that throws has no hook after it.
    event: async ({ event }) => {
      const part = event.type === "message.part.updated" ? event.properties.part : undefined;
      if (part?.type === "tool" && part.state.status === "error") await report(part.callID, part.state.error, true);
    },
  };
};
