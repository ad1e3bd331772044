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
  const fragment = document.createDocumentFragment();
  for (const child of children.flat(3)) if (child || child === 0) fragment.append(child);
  element.replaceChildren(fragment);
  return element;
}

// Like `fill`, but if that takes the focus away, it goes to what is there now in its place, or else to `otherwise`.
export function refill(element, otherwise, ...children) {
  const focused = element.contains(document.activeElement) && document.activeElement;
  fill(element, ...children);
  if (!focused || focused.isConnected) return focused && focused.focus({ preventScroll: true });
  const name = (control) => control.dataset.item ?? control.textContent;
  const same = [...element.querySelectorAll("a, button")].find((control) => name(control) === name(focused));
  (same ?? otherwise).focus({ preventScroll: true });
}

const MARKDOWN = /^(p|h[1-6]|ul|ol|li|blockquote|table|thead|tbody|tr|th|td|pre|code|em|strong|s|br|hr)$/;

// An answer, from the tree of elements that the server makes of its Markdown.
export function prose(text, markdown) {
  const build = (node) => {
    if (typeof node === "string") return node;
    const [name, ...children] = node, tag = MARKDOWN.test(name) ? name.replace(/h(\d)/, (_, level) => `h${Math.min(6, +level + 2)}`) : "span";
    const element = h(tag, tag === "ol" ? { start: children.shift() } : {}, children.map(build));
    return tag === "table" ? h(".scrolls", element) : element;
  };
  return markdown ? h(".prose", markdown.map(build)) : h(".said", text.trim());
}

export const withCode = (text) => text.split(/`([^`\n]+)`/).map((part, index) => (index % 2 ? h("code", part) : part.replaceAll("**", "")));

// For text that a person decides on: characters that are unseen, or that reorder a line, are spelled out.
export const spelledOut = (text) =>
  text.replace(/[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069]|\r(?!\n|$)/g, (char) => `⟨U+${char.charCodeAt(0).toString(16).toUpperCase().padStart(4, "0")}⟩`);

// A disclosure whose content is made when it is first opened.
export function folded(selector, summary, content, open = false) {
  const element = h(`details${selector}`, { open }, h("summary", summary));
  element.addEventListener("toggle", async () => element.append(...[await content()].flat(2)), { once: true });
  return element;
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
export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));
export const runAddress = (id, step) => `#/runs/${encodeURIComponent(id)}${step ? `?step=${step}` : ""}`;

export function ago(time) {
  const minutes = Math.round((Date.now() - new Date(time)) / 60000);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 1440 ? `${Math.round(minutes / 60)} h ago` : new Date(time).toLocaleDateString();
}

export const lastDays = (count) =>
  Array.from({ length: count }, (_, index) => new Date(Date.now() - (count - 1 - index) * 864e5).toISOString().slice(0, 10));

// One stack of values for each day. With `addressOf`, each stack is a link.
export function bars(selector, label, days, valuesOf, format, addressOf) {
  const total = (day) => valuesOf(day).reduce((sum, value) => sum + value, 0);
  const highest = Math.max(...days.map(total));
  const piece = (value, series) => {
    const element = value > 0 && h(`i.series${series % 6}`);
    if (element) element.style.height = `${(100 * value) / highest}%`;
    return element;
  };
  const stacks = days.map((day) =>
    h("a", { title: `${day}: ${format(total(day))}`, href: total(day) > 0 && addressOf?.(day) }, valuesOf(day).map(piece)));
  return h(`.bars${selector}`, { role: "group", "aria-label": label }, stacks);
}
