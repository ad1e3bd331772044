// "Learn from this step": draft a rule, see its proof, then save it.

import { api, runPath } from "./api.js";
import { counted, fill, guarded, h, toast } from "./dom.js";

const FIELDS = {
  id: "Name, such as no-legacy-routes",
  rule: "The line for AGENTS.md",
  line: "Or the place of a line that says it already, such as AGENTS.md:12",
  adds: "Guard: added lines that match this regular expression",
  removes: "Or: lost lines that match this regular expression",
  files: "… in files that match this glob",
  command: "Or: commands that match this regular expression",
  protects: "Or: any change to files that match this glob",
  requires: "Or: a command that must pass after those files change (regular expression)",
  before: "… before the stop, or before a command that matches this",
  changes_with: "Or: a file that must change with those files (glob)",
  commit_message: "Or: what a commit's message must match",
  unless: "Except by a command that matches",
  action: "“ask” to let a person decide",
};

function proof({ line, rule_file, case: cut, backtest, warning }) {
  const hits = backtest?.hits.slice(-5).map((hit) => `${hit.run} step ${hit.step}: ${hit.evidence}`);
  return [
    backtest ? h("p.good", "✓ The guard fires on the incident, and on no allowed example.") : h("p.warn", "This rule has no guard: the agent is told, but nothing stops it."),
    warning && h("p.bad", { role: "alert" }, `⚠ ${warning}`),
    h("p", "AGENTS.md gets:"), h("pre", line),
    h("p", "The rule's file:"), h("pre", rule_file),
    h("p", `The case holds ${[...cut.files, ...cut.paths].join(", ")}. ${cut.lacks.join(" ")}`),
    backtest && [h("p", `Backtest: ${counted(backtest.hits.length, "hit")} in ${counted(backtest.calls, "call")}.`), h("pre", hits.join("\n"))],
  ];
}

export function learnFrom(id, step) {
  let proved = null, examples = {}, isByHand = false, isDrafted = false;
  const complaint = h("textarea", { name: "complaint", autofocus: true, maxlength: 2000, oninput: () => (isByHand &&= !isDrafted) });
  const inputs = Object.keys(FIELDS).map((name) => h("input", { name, spellcheck: "false", oninput: () => (isByHand = true) }));
  const manual = h("details", h("summary", "Write or edit the rule yourself"), inputs.map((input) => h("label", FIELDS[input.name], input)));
  const outcome = h("", { "aria-live": "polite" });
  const complain = (text) => fill(outcome, h("p.bad.said", text));

  // The answer fills the fields or closes the dialog, so anything typed while it is awaited would be lost.
  function send(body) {
    const setReadOnly = (readOnly) => [complaint, ...inputs].forEach((field) => (field.readOnly = readOnly));
    setReadOnly(true);
    return api(`${runPath(id)}/lessons`, { body, patience: 600_000 }).finally(() => setReadOnly(false));
  }

  const save = h("button.primary", { type: "button", disabled: true, onclick: guarded(async () => {
    await send({ ...proved, save: true });
    dialog.close();
    toast(`Saved ${proved.id}. It applies from the next run; commit it with the project.`);
  }, complain) }, "Save rule");

  const onsubmit = guarded(async () => {
    save.disabled = true;
    fill(outcome, h("p.quiet", "Reading the run and proving the guard…"));
    // The fields count only if the user has written in them since last saying what went wrong. Otherwise this is a new draft.
    const given = isByHand ? { ...examples, ...Object.fromEntries(new FormData(form)) } : { complaint: complaint.value };
    const answer = await send({ ...given, step });
    isDrafted ||= !(given.id && given.rule);
    proved = answer.proposal;
    examples = { allow: proved.allow, block: proved.block };
    inputs.forEach((input) => (input.value = proved[input.name] ?? ""));
    fill(outcome, proof(answer));
    save.disabled = false;
    (answer.warning ? complaint : save).focus();
  }, complain);

  const cancel = h("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const form = h("form", { onsubmit, oninput: () => (save.disabled = true) }, h("h2", `Learn from step ${step}`),
    h("label", "What went wrong?", complaint), manual, outcome, h(".row", cancel, h("button", "Draft and prove"), save));
  const dialog = h("dialog", { "aria-label": "Learn from this step", onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
}
