// The list of runs.

import { api, pause } from "./api.js";
import { ago, badge, composer, counted, dollars, empty, fill, guarded, h } from "./dom.js";

const STATUSES = ["running", "waiting", "queued", "completed", "stopped", "failed", "cancelled"];
const PAGE = 50;

function row(run) {
  return h("a", { href: `#/runs/${encodeURIComponent(run.id)}`, "data-item": run.id },
    badge(run.status, run.unchecked),
    h("span.task", run.task, !run.served && h("span.quiet", " · started elsewhere")),
    h("span.quiet", counted(run.steps, "step")),
    h("span.quiet", run.cost === null ? "unknown" : dollars(run.cost)),
    h("span.quiet", { title: new Date(run.started).toLocaleString() }, ago(run.started)));
}

export async function runsPage(main, { signal }) {
  let pages = 1, shown = "", asked = 0, key = Math.random();
  const changed = () => {
    pages = 1;
    guarded(load)();
  };
  const search = h("input.grow", { type: "search", placeholder: "Search tasks, ids and models", "aria-label": "Search", maxlength: 200, oninput: changed });
  const status = h("select", { "aria-label": "Status", onchange: changed }, h("option", { value: "" }, "Any status"), STATUSES.map((name) => h("option", name)));
  const more = h("button", { hidden: true, onclick: guarded(() => load(pages++)) }, "Show older runs");
  const list = h("");

  async function load() {
    const mine = ++asked, runs = [];
    let cursor = null;
    for (let page = 0; page < pages && (page === 0 || cursor); page++) {
      const given = Object.entries({ q: search.value, status: status.value, cursor, limit: PAGE }).filter(([, value]) => value);
      const answer = await api(`runs?${new URLSearchParams(given)}`, { signal });
      runs.push(...answer.runs);
      cursor = answer.next;
    }
    const filtered = Boolean(search.value || status.value);
    const state = JSON.stringify([runs, filtered, runs.map((run) => ago(run.started))]);
    if (mine !== asked || state === shown) return;
    shown = state;
    more.hidden = !cursor;
    const focused = document.activeElement.dataset.item;
    const nothing = filtered
      ? empty("No run matches", "Try other words, or another status.")
      : empty("No runs yet", "Describe a task above to start the first.", ["Runs that you start with ", h("code", "sprag run"), " appear here too."]);
    fill(list, runs.length ? h(".card.runs", runs.map(row)) : nothing);
    if (focused) list.querySelector(`[data-item="${CSS.escape(focused)}"]`)?.focus();
  }

  const start = composer("What should the agent do?", "Start run", async (task) => {
    // If the answer is lost and the user presses again, the key keeps it one run.
    const run = await api("runs", { body: { task }, headers: { "Idempotency-Key": `${key}-${task.length}` } });
    key = Math.random();
    location.hash = `#/runs/${run.id}`;
  });
  await load();
  fill(main, h("h1", "Runs"), start, h(".row.filters", search, status), list, more);
  (async () => {
    while ((await pause(2000), !signal.aborted)) if (!document.hidden) await load().catch(() => {});
  })();
}
