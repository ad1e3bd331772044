// The rules, with their firings and verdicts.

import { api } from "./api.js";
import { ago, bars, counted, empty, fill, h, lastDays } from "./dom.js";

function card(rule) {
  const facts = [
    rule.guard ? `guard: ${rule.guard}` : "no guard",
    rule.age_days !== null && `${counted(rule.age_days, "day")} old`,
    `about ${counted(rule.tokens, "token")} a turn`,
    rule.keep && "a safety rule",
  ];
  const verdicts = Object.entries(rule.verdicts).map(([model, { verdict, reason, time }]) =>
    h("p", h(`span.badge.${verdict}`, verdict), ` on ${model} `, h("span.quiet", `${ago(time)}. ${reason}`)));
  const firings = `${counted(rule.firings, "firing")}${rule.last_firing ? `, last ${ago(rule.last_firing)}` : ""}`;
  return h("section.card.rule", { tabindex: -1, "data-item": true },
    h("", h("h2", rule.id), h("p", rule.line ?? h("span.quiet", "Its line is retired.")), h("p.quiet", `Incident: ${rule.incident || "none"}`),
      h("p.quiet", facts.filter(Boolean).join(" · ")),
      verdicts.length ? verdicts : h("p.quiet", "No verdict yet: ", h("code", `sprag ablate --rule ${rule.id}`))),
    h("", bars("", firings, lastDays(30), (day) => [rule.by_day[day] ?? 0], (count) => counted(count, "firing")),
      h(".axis.quiet", h("span", "30 days"), h("span", firings))));
}

export async function rulesPage(main, { signal }) {
  const { rules } = await api("rules", { signal });
  const none = empty("No rules yet", "When the agent makes a mistake, open its run and choose “Learn from this step”.",
    "The mistake becomes a line in AGENTS.md, a guard and a regression case.");
  fill(main, h("h1", "Rules"), rules.length ? rules.map(card) : none);
}
