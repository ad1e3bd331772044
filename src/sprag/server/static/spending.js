// Spending by day and by model.

import { api } from "./api.js";
import { bars, counted, dollars, empty, fill, h, lastDays } from "./dom.js";

const sum = (rows, name) => rows.reduce((total, row) => total + row[name], 0);

// A price that is unknown is never shown as zero.
function cost(rows) {
  if (sum(rows, "unpriced") === 0) return dollars(sum(rows, "cost"));
  return sum(rows, "cost") ? `over ${dollars(sum(rows, "cost"))}` : "unknown";
}

function table(heading, groups) {
  const cells = (rows) => [sum(rows, "steps").toLocaleString(), sum(rows, "tokens").toLocaleString(), cost(rows)];
  return h(".card", h("table", h("tr", h("th", heading), ["Steps", "Tokens", "Cost"].map((name) => h("th.number", name))),
    groups.map(([label, rows]) => h("tr", h("td", label), cells(rows).map((text) => h("td.number", text))))));
}

export async function spendingPage(main, { signal }) {
  const { spending } = await api("spending?days=30", { signal });
  if (!spending.length) return fill(main, h("h1", "Spending"), empty("Nothing spent in the last 30 days", "Each model call is counted here, by day and by model."));
  const days = lastDays(30), models = [...new Set(spending.map((row) => row.model))];
  const where = (name, value, rows = spending) => rows.filter((row) => row[name] === value);
  const unpriced = sum(spending, "unpriced");
  fill(main, h("h1", "Spending"),
    h(".card", h("h2", `Last 30 days: ${cost(spending)}`), unpriced > 0 && h("p.quiet", `The price of ${counted(unpriced, "step")} is unknown, and is left out of the chart.`),
      bars(".tall", "Cost by day", days, (day) => models.map((model) => sum(where("model", model, where("day", day)), "cost")), dollars),
      h(".axis.quiet", h("span", days[0]), h("span", `${days.at(-1)} (UTC)`))),
    table("Model", models.map((model, index) => [[h(`span.swatch.series${index % 6}`), model], where("model", model)])),
    table("Day", days.toReversed().map((day) => [day, where("day", day)]).filter(([, rows]) => rows.length)));
}
