// One run's page: it follows the log, and streams the text that is not in the log yet.
import { badge, button, complain, every, get, h, link, post, show } from "./tools.js";
import { drawTurn, turnsOf } from "./trace.js";

export function openRun(main, id) {
  const [head, tree, earlier, turns, requests] = ["header", "div.tree", "div.earlier", "div", "div.requests"].map((tag) => h(tag, {}));
  const live = h("p.said.assistant.live", {});
  const scroller = h("div.scroller", {}, tree, earlier, turns);
  const text = h("textarea", { rows: 2, placeholder: "Send a message", ariaLabel: "Message" });
  const composer = h("form.composer", { hidden: true }, text, h("button.primary", {}, "Send"));
  main.replaceChildren(head, scroller, requests, composer);

  const sections = new Map();
  let rows = [], run, source, key, polls = 0;
  const act = (name, body) => post(`chat/${name}`, { sessionId: id, ...body });
  const view = {
    live,
    opened: new Set(),
    diff: (seq) => get("diff", { id, after: seq - 1 }),
    async fork(at) {
      if (run.kind === "workflow" && !confirm("The fork starts at once, and runs every later step again.")) return;
      location.hash = link((await (await act("fork", { at })).json()).sessionId);
    },
  };

  function draw() {
    const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 80;
    const isOver = ["idle", "completed", "failed", "cancelled"].includes(run.status);
    const canAct = ["agent", "workflow"].includes(run.kind);
    show(head, [run.status, run.is_asking], () => [
      h("a.back", { href: "#" }, "← Runs"), h("h1", {}, id), badge(run),
      h("small", {}, [`${run.kind} ${run.name}`, ...Object.entries(run.labels).map((pair) => pair.join("="))].join(" · ")),
      canAct && !isOver && button("Cancel", () => act("cancel")),
      ["blocked", "failed"].includes(run.status) && button("Retry", retry, "primary"),
    ]);
    show(earlier, rows[0]?.seq, () => rows[0]?.seq > 1 && button(`Load earlier (${rows[0].seq - 1} events)`, loadEarlier));
    const drawn = turnsOf(rows).map((turn) => {
      const section = sections.get(turn.first) ?? sections.set(turn.first, h("section.turn", {})).get(turn.first);
      show(section, [turn.last, turn.inputs.length], () => drawTurn(turn, { ...view, canFork: canAct }));
      return section;
    });
    if (drawn.some((section, index) => turns.children[index] !== section)) turns.replaceChildren(...drawn);
    composer.hidden = run.kind !== "agent";
    if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
  }

  async function retry() {
    await post("retry", { id }).catch((error) => {
      if (!error.message.includes("Force")) throw error;
      return confirm(error.message) && post("retry", { id, force: true });
    });
  }

  async function loadEarlier() {
    const older = (await get("trace", { id, before: rows[0].seq })).rows;
    const fromEnd = scroller.scrollHeight - scroller.scrollTop;
    rows = [...older, ...rows];
    draw();
    scroller.scrollTop = scroller.scrollHeight - fromEnd;
  }

  function follow() {
    source = new EventSource(`api/chat/?${new URLSearchParams({ sessionId: id })}`);
    source.onmessage = ({ data }) => {
      const frame = JSON.parse(data);
      if (frame.type === "text") live.append(frame.delta);
      else if (frame.type !== "idle") live.replaceChildren();
    };
    source.addEventListener("end", () => source.close());
  }

  const request = (each) => {
    const words = h("input", { placeholder: each.question ? "Your answer" : "A reason, if you deny", ariaLabel: "Answer or reason" });
    const settle = (name) => () => act(name, { callId: each.call_id, text: words.value });
    return h("div.request", {},
      h("b", {}, each.question ?? `Approve ${each.tool}?`), !each.question && h("pre", {}, JSON.stringify(each.arguments, null, 1)),
      h("div", {}, words, button("Deny", settle("deny")), button(each.question ? "Answer" : "Approve", settle(each.question ? "answer" : "approve"), "primary")));
  };

  const relative = (each) =>
    h(`div.${each.id === id ? "chosen" : ""}`, {}, "\u00a0\u00a0\u00a0".repeat(Math.max(0, each.depth - 1)), each.depth > 0 && "└ ",
      each.status === "deleted" ? each.id : h("a", { href: link(each.id) }, each.id), badge(each),
      h("small", {}, each.owner ? "sub-task" : each.forkedAt !== null && `forked at ${each.forkedAt}`));

  async function poll() {
    const page = await get("trace", { id, after: rows.at(-1)?.seq ?? "" });
    ({ run } = page);
    rows.push(...page.rows);
    draw();
    if (run.kind === "agent" && run.status === "running" && !(source?.readyState < 2)) follow();
    if (page.rows.length || polls++ % 8 === 0) {
      const [waiting, family] = await Promise.all([get("approvals", { id }), get("tree", { id })]);
      show(requests, waiting, () => waiting.map(request));
      show(tree, family, () => family.length > 1 && [h("h2", {}, "Forks and sub-tasks"), family.map(relative)]);
    }
  }

  text.oninput = () => (key = undefined);
  text.onkeydown = (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing && (event.preventDefault(), composer.requestSubmit());
  composer.onsubmit = async (event) => {
    event.preventDefault();
    key ??= crypto.getRandomValues(new Uint32Array(4)).join("-");
    await act("", { text: text.value, key }).then((response) => {
      response.body.cancel();
      [text.value, key] = ["", undefined];
    }, complain);
  };
  every(300, () => main.isConnected, poll).then(() => source?.close());
}
