// Spending by day, by model and by what it was for. Each figure opens the runs behind it.

import { api, query } from "./api.js";
import { bars, counted, dollars, empty, fill, h, lastDays } from "./dom.js";
import { runRow } from "./runs.js";

const KINDS = { run: "Runs", draft: "Drafting rules", trial: "Trials" };
const sum = (rows, name) => rows.reduce((total, row) => total + row[name], 0);
const address = (filter) => `#/spending?${query({ show: "runs", ...filter })}`;

// A price that is unknown is never shown as zero.
function cost(rows) {
  if (sum(rows, "unpriced") === 0) return dollars(sum(rows, "cost"));
  return sum(rows, "cost") ? `over ${dollars(sum(rows, "cost"))}` : "unknown";
}

async function spendersPage(main, signal, { day, model, kind }) {
  const { runs, total } = await api(`spending/runs?${query({ day, model, kind })}`, { signal });
  const rows = runs.map((run) => runRow(run, { steps: run.spent.steps, cost: run.spent.unpriced ? null : run.spent.cost }));
  fill(main, h("p", h("a", { href: "#/spending" }, "← Spending")), h("h1", day ?? model ?? KINDS[kind] ?? "The last 30 days"),
    h("p.quiet", `${counted(total, "run")}, dearest first, each with its share of this figure.${total > runs.length ? ` The first ${runs.length} are shown.` : ""}`),
    h(".card.runs", rows));
}

export async function spendingPage(main, { signal, options }) {
  if (options.show) return spendersPage(main, signal, options);
  const { spending } = await api("spending?days=30", { signal });
  if (!spending.length) return fill(main, h("h1", "Spending"), empty("Nothing spent in the last 30 days", "Each model call is counted here, by day and by model."));
  const days = lastDays(30), models = [...new Set(spending.map((row) => row.model))], unpriced = sum(spending, "unpriced");
  const where = (name, value, rows = spending) => rows.filter((row) => row[name] === value);

  function table(heading, name, values, label = (value) => value) {
    const cells = (rows) => [sum(rows, "steps").toLocaleString(), sum(rows, "tokens").toLocaleString(), cost(rows)];
    const row = (value, index) => where(name, value).length > 0 &&
      h("tr", h("td", h("a", { href: address({ [name]: value }) }, label(value, index))), cells(where(name, value)).map((text) => h("td.number", text)));
    return h(".card.scrolls", h("table", h("tr", h("th", heading), ["Steps", "Tokens", "Cost"].map((text) => h("th.number", text))), values.map(row)));
  }

  const stack = (day) => models.map((model) => sum(where("model", model, where("day", day)), "cost"));
  fill(main, h("h1", "Spending"),
    h(".card", h("h2", h("a", { href: address({}) }, `Last 30 days: ${cost(spending)}`)),
      unpriced > 0 && h("p.quiet", `The price of ${counted(unpriced, "step")} is unknown, and is left out of the chart.`),
      bars(".tall", "Cost by day", days, stack, dollars, (day) => address({ day })),
      h(".axis.quiet", h("span", days[0]), h("span", `${days.at(-1)} (UTC)`))),
    table("Model", "model", models, (model, index) => [h(`span.swatch.series${index % 6}`), model]),
    table("Spent on", "kind", Object.keys(KINDS), (kind) => KINDS[kind]),
    table("Day", "day", days.toReversed()));
}
