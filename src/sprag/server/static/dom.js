// Building the page. Strings only ever become text nodes, so nothing that a model wrote can act as markup.

export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
      else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
    }
  }
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(2).filter((child) => child || child === 0));
  return element;
}

// Code and bold are all the Markdown there is: links and images stay as they were typed.
export function prose(text) {
  const inline = (part) =>
    part.split(/(`[^`\n]+`|\*\*[^*\n]+\*\*)/).map((piece, index) =>
      index % 2 === 0 ? piece : piece[0] === "`" ? h("code", piece.slice(1, -1)) : h("b", piece.slice(2, -2)));
  const parts = text.trim().split(/\n?```[\w-]*\n([^]*?)\n?```\n?/);
  return h(".said", parts.map((part, index) => (index % 2 ? h("pre", part) : inline(part))));
}

// A disclosure whose content is made when it is first opened.
export function folded(selector, summary, content, open = false) {
  const element = h(`details${selector}`, { open }, h("summary", summary));
  element.addEventListener("toggle", async () => element.append(...[await content()].flat()), { once: true });
  return element;
}

export function composer(label, button, send) {
  const field = h("textarea", { "aria-label": label, placeholder: label, required: true, rows: 1, "data-write": true });
  const form = h("form.compose", field, h("button.primary", button));
  field.addEventListener("keydown", (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && form.requestSubmit());
  form.addEventListener("submit", guarded(async () => {
    await send(field.value);
    field.value = "";
  }));
  return form;
}

// A handler that can't be started twice at once, and whose failure is shown.
export function guarded(action, report = toast) {
  let busy = false;
  return async (event) => {
    event?.preventDefault();
    if (busy) return;
    busy = true;
    try {
      await action(event);
    } catch (error) {
      if (error.name !== "AbortError") report(error.message);
    } finally {
      busy = false;
    }
  };
}

let hiding;
export function toast(text) {
  const element = fill(document.getElementById("toast"), text);
  clearTimeout(hiding);
  hiding = setTimeout(() => fill(element), 6000);
}

export const badge = (status, unchecked) => unchecked
  ? h("span.badge.unchecked", { title: "It completed on the model's word: no stop check passed its work." }, "unchecked")
  : h(`span.badge.${status}`, status);
export const empty = (title, ...lines) => h(".card.empty", h("h2", title), lines.map((line) => h("p", line)));
export const counted = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
export const tokens = (usage) => counted(usage.input_tokens + usage.output_tokens, "token");
export const dollars = (cost) => (cost === null ? "cost unknown" : `$${cost.toFixed(cost >= 0.1 ? 2 : 4)}`);

export function ago(time) {
  const minutes = Math.round((Date.now() - new Date(time)) / 60000);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 1440 ? `${Math.round(minutes / 60)} h ago` : new Date(time).toLocaleDateString();
}

export const lastDays = (count) =>
  Array.from({ length: count }, (_, index) => new Date(Date.now() - (count - 1 - index) * 864e5).toISOString().slice(0, 10));

// One stack of values for each day.
export function bars(selector, label, days, valuesOf, format) {
  const total = (day) => valuesOf(day).reduce((sum, value) => sum + value, 0);
  const highest = Math.max(...days.map(total));
  const piece = (value, series) => {
    const element = value > 0 && h(`i.series${series % 6}`);
    if (element) element.style.height = `${(100 * value) / highest}%`;
    return element;
  };
  const stacks = days.map((day) => h("", { title: `${day}: ${format(total(day))}` }, valuesOf(day).map(piece)));
  return h(`.bars${selector}`, { role: "img", "aria-label": label }, stacks);
}
