// The rules: what each guard does, why it is there, how it has fared, and whether it can go. Then the audit.

import { api } from "./api.js";
import { auditSection, tallies } from "./audit.js";
import { ago, bars, counted, empty, fill, folded, h, lastDays, runAddress, withCode } from "./dom.js";

const GUARD = {
  adds: "Added lines that match",
  removes: "Removed lines that match",
  command: "Commands that match",
  protects: "Any change to",
  requires: "Going on without a passing",
  changes_with: "A change that leaves out",
  commit_message: "A commit message that doesn't match",
  run: "A failure of",
  files: "in the files",
  before: "before",
  on: "at",
  unless: "except by a command that matches",
};
const VERDICTS = {
  needed: () => "Keep both the line and the guard: the model still makes this mistake when it has been told.",
  "line-suffices": () => "Keep the line: the model makes the mistake only without it. The guard is now only a safety net.",
  obsolete: (rule) => (rule.retired ? "The guard can go too: the model no longer makes this mistake." : "The line can go: the model no longer makes this mistake without it. Keep the guard for now."),
  inconclusive: () => "Keep both for now: the trials could not rule the mistake out.",
};

function guard(table) {
  if (!table) return h("p.warn", "It has no guard: the agent is told, but nothing stops it.");
  const parts = Object.keys(GUARD).filter((key) => table[key]).map((key) => [` ${GUARD[key].toLowerCase()} `, h("code", [table[key]].flat().join(", "))]);
  return h("p", h("b", table.action === "ask" ? "The guard asks about" : "The guard blocks"), parts);
}

function verdicts(rule) {
  if (rule.keep) return h("p.quiet", "It is a safety rule, so it stays whatever trials show.");
  const known = Object.entries(rule.verdicts).map(([model, { verdict, time }]) =>
    h("p", h(`span.badge.${verdict}`, model), ` ${VERDICTS[verdict](rule)} `, h("span.quiet", `Tried ${ago(time)}.`)));
  return known.length ? known : h("p.quiet", "Keep both for now: no trial has tested whether the model still needs this rule.");
}

const firing = ({ run, step, evidence, model, time }) =>
  h("p.entry", run ? h("a", { href: runAddress(run, step) }, `${ago(time)}, step ${step}`) : h("span.quiet", `${ago(time)}, in ${model}`), " ", evidence && h("code", evidence));

function card(rule, audited) {
  const facts = [rule.age_days !== null && `${counted(rule.age_days, "day")} old`, `about ${counted(rule.tokens, "token")} a turn`];
  const firings = `${counted(rule.firings, "firing")}${rule.last_firing ? `, last ${ago(rule.last_firing)}` : ""}`, history = h("");
  audited.then(({ rules }) => fill(history, tallies(rules.find(({ id }) => id === rule.id))), () => {});
  return h("section.card.rule", { tabindex: -1, "data-item": true },
    h("", h("h2", rule.id), h("p", rule.line ? withCode(rule.line) : h("span.quiet", "Its line is retired.")), guard(rule.table),
      h("p", h("b", "The incident: "), rule.incident || "None is on record."), verdicts(rule), h("p.quiet", facts.filter(Boolean).join(" · "))),
    h("", bars("", "Firings by day", lastDays(30), (day) => [rule.by_day[day] ?? 0], (count) => counted(count, "firing")), h(".quiet", "Firings in the last 30 days")),
    h(".wide", rule.firings ? folded("", firings, () => rule.latest.map(firing)) : h("p.quiet", "It has not fired."), history));
}

export async function rulesPage(main, { signal }) {
  const { rules, problems } = await api("rules", { signal }), audited = api("audit", { signal, patience: 600_000 });
  const none = empty("No rules yet", "When the agent makes a mistake, open its run and choose “Learn from this step”.",
    "The mistake becomes a line in AGENTS.md, a guard and a regression case.");
  const broken = problems.map((problem) => h(".card.bad", h("h2", "A rule's file can't be read, so no run can start"), h(".said", problem)));
  fill(main, h("h1", "Rules"), broken, rules.length || problems.length ? rules.map((rule) => card(rule, audited)) : none, auditSection(audited));
}
