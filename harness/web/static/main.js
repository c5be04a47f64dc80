import { openRun } from "./run.js";
import { badge, button, complain, every, get, h, link, show } from "./tools.js";

const filters = document.querySelector("#filters");
const chosen = () => decodeURIComponent(location.hash.slice(1));
let cursors = [""];
let asked = 0;

const item = (run) =>
  h(`a.run.${run.id === chosen() ? "chosen" : ""}`, { href: link(run.id) },
    h("b", {}, run.id), badge(run),
    h("small", {}, `${run.kind} ${run.name}`, run.failing_projections && " · a projection fails"),
    h("small", {}, new Date(run.updated_at).toLocaleString([], { dateStyle: "short", timeStyle: "short" })));

async function list(newCursors = cursors) {
  cursors = newCursors;
  const mine = ++asked;
  const page = await get("runs", { ...Object.fromEntries(new FormData(filters)), cursor: cursors.at(-1) });
  if (mine !== asked) return;
  Object.assign(document.querySelector("#world"), { textContent: page.world, title: page.world });
  show(document.querySelector("#runs"), [page, chosen(), cursors], () => [
    page.attention.length > 0 && h("section.attention", {}, h("h2", {}, "Needs attention"), page.attention.map(item)),
    h("h2", {}, "Runs"),
    page.runs.length ? page.runs.map(item) : h("p.quiet", {}, page.cursor ? "None on this page." : "None found."),
    h("footer", {},
      cursors.length > 1 && button("Newer", () => list(cursors.slice(0, -1))),
      page.cursor && button("Older", () => list([...cursors, page.cursor]))),
  ]);
}

function route() {
  const main = h("main", {}, h("p.quiet.empty", {}, "Choose a run to see its trace."));
  document.querySelector("main").replaceWith(main);
  document.body.classList.toggle("has-run", Boolean(chosen()));
  if (chosen()) openRun(main, chosen());
  list().catch(complain);
}

filters.oninput = () => /^$|=./.test(filters.label.value) && list([""]).catch(complain);
filters.onsubmit = (event) => event.preventDefault();
addEventListener("hashchange", route);
route();
every(2000, () => true, list);
