// What a run needs from a person: an approval, an answer, or a higher limit.

import { sendsOnCtrlEnter } from "./composer.js";
import { asText, counted, dollars, fill, guarded, h, spelledOut, withCode } from "./dom.js";

// A click that was meant for the question before must not land on this one.
const SETTLING = 500;

function card(content) {
  const problem = h("p.bad.problem", { role: "alert" });
  const action = (work) => guarded(async () => {
    fill(problem);
    await work();
  }, (text) => fill(problem, text));
  const { onsubmit, children } = content(action);
  const element = h("form.card.question", { tabindex: -1, onsubmit }, children, problem), buttons = element.querySelectorAll("button");
  requestAnimationFrame(() => element.scrollHeight > element.clientHeight + 20 && element.firstChild.after(h("p.warn", "This is long. Scroll to its end to answer.")));
  buttons.forEach((button) => (button.disabled = true));
  setTimeout(() => buttons.forEach((button) => (button.disabled = false)), SETTLING);
  return element;
}

// Each answer names its question, so it can reach no other. `message` is the page's own field: if the reason for
// a denial was typed there, it is taken from there.
export function questionCard(asked, order, message) {
  const isAQuestion = asked.kind === "question", label = isAQuestion ? "Your answer" : "If you deny it: why, or what to do instead";
  const field = h("textarea", { "aria-label": label, placeholder: label, rows: 1, "data-write": isAQuestion, onkeydown: sendsOnCtrlEnter });
  const draft = `sprag-answer-${asked.run}-${asked.seq}`;
  field.value = sessionStorage.getItem(draft) ?? "";
  field.addEventListener("input", () => sessionStorage.setItem(draft, field.value));
  const approve = (scope) => order("approvals", { approve: true, scope, question: asked.seq });
  async function say() {
    const source = field.value.trim() ? field : message.field, text = source.value;
    if (isAQuestion && !text.trim()) return field.focus();
    element.sent = text;
    await order("approvals", { approve: false, message: text, question: asked.seq });
    if (source === message.field) message.dropSent(text);
  }
  const element = card((action) => {
    const onsubmit = action(say);
    if (isAQuestion) return { onsubmit, children: [h("h2", { role: "alert" }, "The agent asks"), h(".said", asked.text), h(".compose", field, h("button.primary", "Answer"))] };
    const button = (selector, text, scope) => h(`button${selector}`, { type: "button", onclick: action(() => approve(scope)) }, text);
    const lasts = asked.permits.some((permit) => /^(host|read):/.test(permit));
    const shown = Object.entries(asked.input).map(([name, value]) => `${name}: ${asText(value)}`);
    return { onsubmit, children: [
      h("h2", { role: "alert" }, `${asked.tool} needs your approval`), h("p.quiet", withCode(spelledOut(`Because ${asked.text}.`))), shown.length > 0 && h("pre", spelledOut(shown.join("\n"))),
      h(".row", button(".primary", lasts ? "Approve for this run" : "Approve", "run"), lasts && button("", "Once", "once"),
        asked.permits.length > 0 && button("", "Always", "always"), h(".compose.grow", field, h("button", "Deny"))),
    ] };
  });
  // Words that were typed here, and that no answer has carried.
  return Object.assign(element, { unsent: () => (field.value === element.sent ? "" : field.value) });
}

export function limitCard(limit, order) {
  const isMoney = limit.cost >= limit.max_cost, name = isMoney ? "max_cost" : "max_steps";
  const least = isMoney ? Math.floor(limit.cost * 100 + 1) / 100 : limit.steps + 1;
  const field = h("input", { type: "number", required: true, min: least, step: isMoney ? 0.01 : 1, value: Math.max(least, 2 * limit[name]).toFixed(isMoney ? 2 : 0) });
  return card((action) => ({
    onsubmit: action(() => order("resume", { [name]: Number(field.value) })),
    children: [
      h("h2", `Stopped at its limit of ${isMoney ? dollars(limit.max_cost) : counted(limit.max_steps, "step")}`),
      h(".row", h("label.inline", isMoney ? "New limit in dollars" : "New limit in steps", field), h("button.primary", "Resume")),
      h("p.quiet", `The new limit includes what is spent. A message instead starts a fresh allowance of ${counted(limit.allowance[0], "step")} and ${dollars(limit.allowance[1])}.`),
    ],
  }));
}
