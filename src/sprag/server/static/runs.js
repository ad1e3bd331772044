// The list of runs.

import { api, pause, query } from "./api.js";
import { composer } from "./composer.js";
import { ago, badge, counted, dollars, empty, fill, guarded, h, refill, runAddress, toast } from "./dom.js";

const STATUSES = ["running", "waiting", "queued", "completed", "stopped", "failed", "cancelled"];
const ORDERS = { newest: "Newest first", oldest: "Oldest first", dearest: "Dearest first", longest: "Most steps first" };
const PAGE = 50;

export function runRow(run, { steps, cost } = run) {
  const origin = run.is_a_trial ? (run.id.startsWith("draft-") ? "Drafting a rule" : `Trial: ${run.task}`) : run.task;
  return h("a", { href: runAddress(run.id), "data-item": run.id },
    badge(run.status, run.unchecked),
    h("span.task", origin, !run.served && !run.is_a_trial && h("span.quiet", " · started elsewhere")),
    h("span.quiet", counted(steps, "step")),
    h("span.quiet", cost === null ? "unknown" : dollars(cost)),
    h("span.quiet", { title: new Date(run.started).toLocaleString() }, ago(run.started)));
}

export async function runsPage(main, { signal, options }) {
  const kept = Object.keys(options).length ? options : JSON.parse(sessionStorage.getItem("sprag-filters") ?? "{}");
  let pages = kept.pages ?? 1, shown = "", asked = 0;
  const changed = () => {
    pages = 1;
    guarded(load)();
  };
  const choice = (label, chosen, choices) =>
    h("select", { "aria-label": label, onchange: changed }, choices.map(([value, text]) => h("option", { value, selected: value === chosen }, text)));
  const search = h("input.grow", { type: "search", placeholder: "Search tasks, ids and models", "aria-label": "Search", maxlength: 200, value: kept.q, oninput: changed });
  const status = choice("Status", kept.status, [["", "Any status"], ...STATUSES.map((name) => [name, name])]);
  const sort = choice("Order", kept.sort, Object.entries(ORDERS));
  const more = h("button", { hidden: true, onclick: guarded(() => load(pages++)) }, "Show more runs");
  const list = h("");

  async function load() {
    const mine = ++asked, runs = [], filters = { q: search.value, status: status.value, sort: sort.value };
    sessionStorage.setItem("sprag-filters", JSON.stringify({ ...filters, pages }));
    let cursor = null;
    for (let page = 0; page < pages && (page === 0 || cursor); page++) {
      const answer = await api(`runs?${query({ ...filters, cursor, limit: PAGE })}`, { signal });
      runs.push(...answer.runs);
      cursor = answer.next;
    }
    const filtered = Boolean(filters.q || filters.status);
    const state = JSON.stringify([runs, filtered, runs.map((run) => ago(run.started))]);
    if (mine !== asked || state === shown) return;
    shown = state;
    more.hidden = !cursor;
    const nothing = filtered
      ? empty("No run matches", "Try other words, or another status.")
      : empty("No runs yet", "Describe a task above to start the first.", "Runs that you start in a terminal or an editor appear here too.");
    refill(list, main, runs.length ? h(".card.runs", runs.map((run) => runRow(run))) : nothing);
  }

  const start = composer("task", "What should the agent do?", "Start run", async (task, key, replaces) => {
    const run = await api("runs", { body: { task, replaces }, key, patience: 300_000 });
    if (replaces) toast("This takes the place of your earlier try, which is cancelled if it was at work.");
    location.hash = runAddress(run.id);
  });
  await load();
  fill(main, h("h1", "Runs"), start, h(".row.filters", search, status, sort), list, more);
  (async () => {
    while ((await pause(2000), !signal.aborted)) if (!document.hidden) await load().catch(() => {});
  })();
}
