// Strings only ever become text nodes, so nothing that a model or a user wrote is markup.
export function h(tag, properties, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = Object.assign(document.createElement(name), properties);
  element.classList.add(...classes.filter(Boolean));
  element.append(...children.flat(2).filter((child) => child || child === 0));
  return element;
}

async function answer(response) {
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
}

export const get = async (path, query) => (await answer(await fetch(`api/${path}?${new URLSearchParams(query)}`))).json();

export const post = async (path, body) =>
  answer(await fetch(`api/${path}`, { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) }));

let fading;
export function complain(error) {
  const box = document.querySelector("#problem");
  Object.assign(box, { textContent: error.message, hidden: false });
  clearTimeout(fading);
  fading = setTimeout(() => (box.hidden = true), 6000);
}

export const button = (label, action, kind = "") =>
  h(`button.${kind}`, {
    type: "button",
    async onclick() {
      this.disabled = true;
      await Promise.resolve(action()).catch(complain);
      this.disabled = false;
    },
  }, label);

// Replaces a part of the page only when what it shows has changed, so that focus and selection stay.
export function show(element, data, draw) {
  const shown = JSON.stringify(data);
  if (element.shown !== shown) element.replaceChildren(...[draw()].flat(2).filter(Boolean));
  element.shown = shown;
}

export async function every(milliseconds, isWanted, work) {
  while (isWanted()) {
    if (!document.hidden) await work().catch(complain);
    await new Promise((resolve) => setTimeout(resolve, milliseconds));
  }
}

export const link = (id) => `#${encodeURIComponent(id)}`;

export const badge = (run) =>
  run.is_asking ? h("span.badge.asking", {}, "needs a person") : h(`span.badge.${run.status}`, {}, run.status);

export function duration(ms) {
  if (ms < 1000) return `${Math.max(0, Math.round(ms))} ms`;
  const [size, unit] = ms < 1e5 ? [1e3, "s"] : ms < 6e6 ? [6e4, "min"] : ms < 2e8 ? [36e5, "h"] : [864e5, "d"];
  return `${(ms / size).toFixed(1)} ${unit}`;
}
