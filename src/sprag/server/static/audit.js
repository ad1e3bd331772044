// The audit: what the project's instructions cost, and how agents and commits have kept them.

import { ago, counted, fill, folded, h, runAddress, withCode } from "./dom.js";

const when = (seconds) => ago(seconds * 1000);
const link = (run, step, text) => h("a", { href: runAddress(run, step) }, text);
const section = (title, entries) => entries.length > 0 && h(".card", h("h2", title), entries);

// How often a rule was broken, with the latest breaks.
export function tallies(rule) {
  const sources = rule ? [[rule.sessions, rule.unit, "by agents"], [rule.commits, "commit", "in git"]] : [];
  return sources.filter(([counts]) => counts.chances).map(([{ breaks, chances, examples }, unit, where]) => {
    const text = `Broken in ${breaks} of ${counted(chances, unit)} ${where}`;
    const entry = ({ time, place, step, evidence }) =>
      h("p.entry", step ? link(place, step, `${when(time)}, step ${step}`) : h("span.quiet", `${when(time)}, ${place}`), " ", h("code", evidence));
    return breaks ? folded("", text, () => examples.map(entry)) : h("p.quiet", text);
  });
}

function findings(audit) {
  const unguarded = (rule) => h(".entry", h("p", withCode(rule.text), h("span.quiet", ` ${rule.file}:${rule.line}`)), tallies(rule));
  const stale = ({ file, line, name, why }) => h("p.entry", h("span.quiet", `${file}:${line} `), h("code", name), `: ${why}`);
  const failure = ({ example, runs, times, latest_run }) => h("p.entry", link(latest_run, 0, `${times} times in ${counted(runs, "session")}`), " ", h("code", example));
  const correction = ({ run, step, time, how, said }) => h("p.entry", link(run, step, `${when(time)}, ${how}`), " ", said);
  const more = audit.unguarded ? ` ${counted(audit.unguarded, "line")} of them can't be checked without a guard.` : "";
  return [
    h("p", `Your instructions cost about ${counted(audit.tokens, "token")} on every turn.${more}`), h("p.quiet", audit.source),
    section("Lines that could have a guard", audit.rules.filter((rule) => !rule.adopted).map(unguarded)),
    section("Lines that name something that is gone", audit.stale.map(stale)),
    section("Failures that recur", audit.failures.map(failure)),
    section("Where someone stepped in", audit.corrections.slice(0, 50).map(correction)),
  ];
}

export function auditSection(audited) {
  const body = h("", h("p.quiet", "Reading past sessions and commits…"));
  audited.then((audit) => fill(body, findings(audit)), (error) => fill(body, h("p.bad", error.message)));
  return h("section.audit", h("h1", "Audit"), body);
}
