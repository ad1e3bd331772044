// One run: its heading, its live trace, and the controls.

import { api, follow, runPath } from "./api.js";
import { badge, composer, counted, dollars, fill, guarded, h, toast, tokens } from "./dom.js";
import { learnFrom } from "./learn.js";
import { diffView, Trace } from "./trace.js";

const AT_WORK = ["queued", "running"];

export async function runPage(main, { signal, info, id }) {
  const path = runPath(id);
  let run = await api(path, { signal }), drawn = "", stale = false;
  const facts = h(".row"), question = h(""), changes = h("");
  const offline = h("span.warn", { hidden: true, role: "status" }, "Reconnecting…");
  const trace = new Trace(id, signal, info.can_learn && ((step) => learnFrom(id, step)));

  const order = async (verb, body = {}) => {
    await api(`${path}/${verb}`, { body });
    refresh();
  };
  const button = (selector, label, action) => h(`button${selector}`, { type: "button", onclick: guarded(action) }, label);
  const message = composer("Message", "Send", async (text) => {
    await order("messages", { text });
    if (AT_WORK.includes(run.status)) toast("Sent. The agent reads it before its next step.");
  });

  async function showChanges() {
    const files = await api(`${path}/diff`);
    const body = files.length ? files.map((file) => [h("h2", file.path), diffView(file.diff)]) : h("p.quiet", "No file has changed.");
    fill(changes, h(".card", body));
  }

  async function apply() {
    const { applied, left } = await api(`${path}/apply`, { body: {} });
    toast(`Applied ${counted(applied.length, "file")} to the project.${left.length ? ` Not carried over: ${left.join(", ")}.` : ""}`);
    refresh();
  }

  function asking(asked) {
    if (asked.kind === "question") return h(".card.question", h("h2", "The agent asks"), h(".said", asked.text));
    const answer = (approve, scope) => () => order("approvals", { approve, scope, question: asked.seq });
    const lasts = asked.permits.some((permit) => /^(host|read):/.test(permit));
    const shown = Object.entries(asked.input).map(([name, value]) => `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`);
    return h(".card.question", { role: "alert" }, h("h2", `${asked.tool} needs your approval`), h("p.quiet", `Because ${asked.text}.`),
      shown.length > 0 && h("pre", shown.join("\n")), h(".row", button(".primary", lasts ? "Approve for this run" : "Approve", answer(true)),
        lasts && button("", "Once", answer(true, "once")), asked.permits.length > 0 && button("", "Always", answer(true, "always")), button("", "Deny", answer(false))));
  }

  const numbers = h("span.quiet.grow");
  function draw() {
    fill(numbers, [run.model, counted(run.steps, "step"), tokens(run.usage), dollars(run.cost), run.id].filter(Boolean).join(" · "));
    // Controls are redrawn only when they differ, so that they keep the focus while a run streams.
    const state = JSON.stringify([run.status, run.unchecked, run.can_apply, run.planning, run.question?.seq]);
    if (state === drawn) return;
    drawn = state;
    const open = [...AT_WORK, "waiting"].includes(run.status);
    document.title = `${run.status} · ${run.task.slice(0, 60)}`;
    fill(facts, badge(run.status), run.unchecked && badge(run.status, true), numbers, offline, button("", "Changes", () => (changes.firstChild ? fill(changes) : showChanges())),
      run.can_apply && button(run.status === "completed" ? ".primary" : "", "Apply to project", apply),
      run.planning && run.status === "completed" && button(".primary", "Carry out the plan", () => order("approvals", { approve: true })),
      !run.parent && open && button("", "Cancel", () => order("cancel")),
      !run.parent && ["failed", "cancelled"].includes(run.status) && button("", "Resume", () => order("resume")));
    fill(question, run.question && asking(run.question));
    const hints = { approval: "Or deny it, and say what to do instead", question: "Your answer" };
    message.firstChild.placeholder = hints[run.question?.kind] ?? (open ? "Steer the agent" : "Continue with a message");
    message.hidden = Boolean(run.parent) || (run.model.startsWith("workflow:") && !run.question);
  }

  const fetchRun = guarded(async () => {
    while (stale) {
      stale = false;
      run = await api(path, { signal });
      draw();
    }
  }, () => {});
  function refresh() {
    stale = true;
    fetchRun();
  }

  draw();
  fill(main, h("h1.title", run.task), facts, h(".trace", changes), trace.element, h(".dock", question, message));
  scrollTo(0, 0);
  const watching = [...AT_WORK, "waiting"].includes(run.status);
  follow(id, signal, (events) => {
    const page = document.documentElement;
    const atTheEnd = page.scrollHeight - page.clientHeight - scrollY < 200;
    events.forEach((event) => trace.add(event));
    if (events.some((event) => event.seq)) refresh();
    if (atTheEnd && (watching || AT_WORK.includes(run.status))) scrollTo(0, page.scrollHeight);
  }, (connected) => (offline.hidden = connected));
}
