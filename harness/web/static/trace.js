// Events as turns: the conversation on one side, and a waterfall of the calls on the other.
import { button, complain, duration, h } from "./tools.js";

const OUTCOMES = ["result", "failure", "possibly_ran", "abandoned"];
const NOTES = {
  answered: (row) => `${row.verdict}${row.by ? ` by ${row.by}` : ""} ${row.text}`,
  approval_requested: (row) => `${row.tool} asks for a person`,
  started: (row) => row.text && `started with ${row.text}`,
  signal: (row) => `signal ${row.name} ${row.text}`,
  delegated: () => "sub-tasks started",
  replied: (row) => `a child ${row.status}`,
  verified: (row) => `verify: ${row.verdict.replace("_", " ")}`,
  compaction_started: () => "compacting",
  cancel_requested: () => "cancellation requested",
  command: (row) => `command ${row.text}`,
  decided: (row) => (row.error ? `refused: ${row.text}` : `events ${row.text}`),
  moved: (row) => `moved to ${row.text}`,
  retried: () => "retried",
  timer: () => "timer",
  ticked: () => "tick",
};

export function turnsOf(rows) {
  const turns = [], queued = new Map();
  let turn;
  for (const row of rows) {
    if (!turn) turns.push((turn = { first: row.seq, rows: [], inputs: [] }));
    if (row.type === "input") queued.set(row.turn, row);
    const sent = ["turn_started", "steered", "turn_ended"].includes(row.type) && queued.get(row.turn);
    if (sent) queued.delete(row.turn), turn.rows.push({ ...row, type: "user", text: sent.text || "(no text)" });
    turn.rows.push(row);
    turn.last = row.seq;
    if (row.type === "turn_ended" && !sent) turn = undefined;
  }
  if (queued.size) (turn ?? turns.at(-1)).inputs = [...queued.values()];
  const isWorthShowing = (row) => ["user", "intent", "blocked", "finished"].includes(row.type) || NOTES[row.type]?.(row);
  return turns.filter((each) => each.inputs.length || each.rows.some(isWorthShowing));
}

function lanesOf(rows) {
  const lanes = [], open = new Map(), calls = {};
  for (const row of rows) {
    Object.assign(calls, row.calls);
    if (row.type === "intent") {
      const lane = { intent: row, name: row.name, given: calls[row.call]?.[1] ?? row.text };
      open.set(row.call, lane);
      lanes.push(lane);
    } else if (OUTCOMES.includes(row.type)) {
      if (open.has(row.call)) open.get(row.call).end = row;
      else lanes.push({ intent: row, end: row, name: calls[row.call]?.[0] ?? row.call, given: calls[row.call]?.[1] });
      open.delete(row.call);
    } else if (row.takeover) {
      for (const lane of open.values()) lane.cutAt ??= row.at;
      lanes.push({ note: `Worker lost. ${row.worker} took over`, kind: "crash" });
    } else if (["blocked", "projection_failed"].includes(row.type)) {
      lanes.push({ note: row.text ? `Blocked. ${row.text}` : `The projection ${row.name} fails. ${row.error}`, kind: "crash" });
    } else if (NOTES[row.type]?.(row)) lanes.push({ note: NOTES[row.type](row), kind: "" });
  }
  return lanes;
}

function stateOf({ intent, end, cutAt }) {
  if (!end) return cutAt ? ["cut", "cut off"] : ["open", "running"];
  if (end.type === "abandoned" && intent.kind === "model") return ["cut", "stopped"];
  if (["possibly_ran", "abandoned"].includes(end.type)) return ["doubt", "possibly ran"];
  return end.error ? ["bad", "failed"] : [intent.kind ?? "tool", ""];
}

function drawLane(lane, start, span, view) {
  if (lane.note) return h(`p.note.${lane.kind}`, {}, lane.note);
  const { intent, end } = lane, [state, word] = stateOf(lane), until = lane.cutAt ?? end?.at;
  const bar = h(`i.${state}`, {}), diff = h("pre.diff", { hidden: true });
  bar.style.left = `${Math.min(99, ((intent.at - start) / span) * 100)}%`;
  bar.style.width = `${(((until ?? start + span) - intent.at) / span) * 100}%`;
  const tokens = end?.usage && `${end.usage.input_tokens.toLocaleString()} → ${end.usage.output_tokens.toLocaleString()} tokens`;
  async function ontoggle() {
    view.opened[this.open ? "add" : "delete"](intent.seq);
    if (!this.open || !end?.files?.length || !diff.hidden) return;
    const lines = (await view.diff(end.seq).catch(complain))?.split("\n") ?? [];
    diff.replaceChildren(...lines.map((line) => h(`span.${{ "+": "added", "-": "removed" }[line[0]] ?? ""}`, {}, `${line}\n`)));
    diff.hidden = false;
  }
  return h(`details.lane.${state === "doubt" ? "doubted" : ""}`, { open: view.opened.has(intent.seq), ontoggle },
    h("summary", {},
      h("span.name", { title: lane.name }, lane.name, intent.attempt > 1 && h("small", {}, ` try ${intent.attempt}`)),
      h("span.track", {}, bar),
      h("span.figures", {}, word && h(`span.badge.${state}`, {}, word), !word && tokens, end?.files?.length > 0 && `${end.files.length} changed`),
      h("small", {}, end && !lane.cutAt && duration(until - intent.at))),
    lane.given && [h("h3", {}, "Arguments"), h("pre", {}, lane.given)],
    end?.text && [h("h3", {}, state === "doubt" ? "Why it is in doubt" : end.error || "Result"), h("pre", {}, end.text)],
    end?.files?.length > 0 && h("h3", {}, `Changed ${end.files.join(", ")}`), diff,
    end && view.canFork && button("Fork after this call", () => view.fork(end.seq)));
}

export function drawTurn({ rows, inputs }, view) {
  const ended = rows.findLast((row) => ["turn_ended", "finished"].includes(row.type));
  const lanes = lanesOf(rows), times = lanes.flatMap((lane) => [lane.intent?.at, lane.cutAt ?? lane.end?.at]).filter(Boolean);
  const start = Math.min(...times), span = Math.max(1, Math.max(...times) - start);
  const isOpen = rows.some((row) => row.type === "user") && !ended;
  const said = rows.map((row) => {
    if (row.type === "user") return h("p.said.user", {}, row.text);
    // While its call is the latest, the stream shows this text.
    if (row.said && row.text && !(isOpen && row === rows.at(-1))) return h("p.said.assistant", {}, row.text);
    if (!["turn_ended", "finished"].includes(row.type)) return null;
    const outcome = row.status === "completed" ? row.text && h("pre", {}, row.text) : h("p.said.bad", {}, `${row.error}: ${row.text}`);
    return [row.partial && h("p.said.assistant", {}, row.partial), outcome];
  });
  return [
    h("div.talk", {}, said, isOpen && view.live, inputs.map((row) => h("p.said.user.queued", { title: "Queued" }, row.text))),
    h("div.waterfall", {},
      h("header", {}, h("small", {}, new Date(rows[0].at).toLocaleString(), ended && times.length > 0 && ` · ${duration(span)}`),
        ended && view.canFork && button("Fork from here", () => view.fork(ended.seq), "small")),
      lanes.map((lane) => drawLane(lane, start, span, view))),
  ];
}
