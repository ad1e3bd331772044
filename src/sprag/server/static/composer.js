// A field for a task or a message. What is typed outlasts leaving the page, and is never sent twice.

import { fill, guarded, h } from "./dom.js";

export const sendsOnCtrlEnter = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && event.target.form.requestSubmit();

// `send` gets the text and its key. The key stays the same until an answer has come or the text has been edited.
// After an edit it also gets the key of the earlier try, which may have arrived.
export function composer(name, label, button, send) {
  const kept = JSON.parse(sessionStorage.getItem(`sprag-draft-${name}`) ?? "{}");
  const keep = () => sessionStorage.setItem(`sprag-draft-${name}`, JSON.stringify({ ...kept, text: field.value }));
  const field = h("textarea", { "aria-label": label, placeholder: label, required: true, rows: 1, "data-write": true, oninput: keep, onkeydown: sendsOnCtrlEnter }, kept.text);
  const problem = h("p.bad.problem", { role: "alert" });
  const write = (text) => {
    field.value = text;
    keep();
  };
  // Takes out a text that has been sent, and keeps what was typed after it meanwhile.
  const dropSent = (text) => write(field.value.startsWith(text) ? field.value.slice(text.length) : field.value);
  const onsubmit = guarded(async () => {
    const text = field.value, earlier = kept.tried;
    if (earlier?.text !== text) kept.tried = { text, key: crypto.getRandomValues(new Uint32Array(4)).join("-"), replaces: earlier?.key };
    keep();
    fill(problem);
    await send(text, kept.tried.key, kept.tried.replaces);
    delete kept.tried;
    dropSent(text);
  }, (text) => fill(problem, text));
  return Object.assign(h("form", { onsubmit }, problem, h(".compose", field, h("button.primary", button))), { field, write, dropSent });
}
