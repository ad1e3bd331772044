// Reviewing a run's changes. The only way to apply them is here, and applies exactly what is shown.

import { api, runPath } from "./api.js";
import { counted, fill, folded, guarded, h, spelledOut, toast } from "./dom.js";

const MODES = { 40: "a folder", 100644: "an ordinary file", 100755: "an executable file", 120000: "a symbolic link" };
const OPEN_AT_FIRST = 500;

export function diffView(diff) {
  const lines = diff.replace(/\n$/, "").split("\n").slice(1), first = lines.findIndex((line) => line.startsWith("@@"));
  const head = first < 0 ? lines : lines.slice(0, first - 2), kinds = { "+": ".added", "-": ".removed", "@": ".quiet" };
  const notes = head.map((line) => {
    const [, what, mode] = line.match(/^(new file|deleted file|old|new) mode (\d+)$/) ?? [];
    if (!what) return line;
    const kind = MODES[mode] ?? MODES[Number(mode.slice(0, 3))] ?? `of mode ${mode.slice(-3)}`;
    return { "new file": mode === "100644" ? lines.length === 1 && "It is empty." : `It is ${kind}.`, new: `It is now ${kind}.` }[what];
  });
  const hunks = first < 0 ? [] : lines.slice(first), endings = new Set(hunks.filter((line) => /^[-+ ]/.test(line)).map((line) => line.endsWith("\r")));
  // Where the line endings differ, they are a part of the change.
  const body = hunks.map((line) => h(kinds[line[0]] ?? "", spelledOut(endings.size > 1 ? line.replace(/\r$/, "␍") : line)));
  return h("pre.diff", notes.filter(Boolean).map((note) => h(".warn", note)), body);
}

async function allChanges(id) {
  const page = (offset) => api(`${runPath(id)}/changes?offset=${offset}`), changes = await page(0);
  while (changes.files.length < changes.total) {
    const more = await page(changes.files.length);
    if (more.version !== changes.version) return allChanges(id);
    changes.files.push(...more.files);
  }
  return changes;
}

// `update` takes the run as it now is, and the numbers of its latest change and of its latest applying.
export function reviewChanges(id, onApplied) {
  let shown, run, version = 0;
  const title = h("h2", "Changes"), files = h(".files", h("p.quiet", "Loading…")), state = h("p.grow", { role: "status" });
  const complain = (text) => fill(state, h("span.bad", text));

  const load = guarded(async () => {
    shown = await allChanges(id);
    const file = ({ path, status, diff }, index) => folded(".file", [h("b", status), h("span", spelledOut(path))], () => diffView(diff), index < OPEN_AT_FIRST);
    fill(title, `Changes to ${counted(shown.total, "file")}`);
    fill(files, shown.left.length > 0 && h("p.warn", `These would not be applied, because they are large, secret or ignored, or may have been moved into such a place: ${shown.left.join(", ")}.`),
      shown.folders.length > 0 && h("p.quiet", `These folders change too, with no file in them: ${shown.folders.join(", ")}.`),
      shown.total ? shown.files.map(file) : h("p.quiet", run.served ? "There is nothing left to apply." : "No file has changed."));
    draw();
    files.focus();
  }, complain);

  const apply = h("button.primary", { hidden: true, onclick: guarded(async () => {
    const { applied } = await api(`${runPath(id)}/apply`, { body: { version: shown.version } });
    dialog.close();
    toast(`Applied ${counted(applied.length, "file")} to the project.`);
    onApplied();
  }, complain) });
  const again = h("button.primary", { hidden: true, onclick: load }, "Show the latest changes");

  let drawn;
  function draw() {
    const isOld = version > shown.version, isAtWork = ["queued", "running"].includes(run.status);
    const now = JSON.stringify([isOld, isAtWork, run.can_apply, shown.version]);
    if (now === drawn) return;
    drawn = now;
    const note = isOld ? "What is shown is out of date." : isAtWork ? "The run is still at work." : run.can_apply && run.status !== "completed" && "The run has not completed, so this may be half of the work.";
    fill(state, h("span.warn", note));
    again.hidden = !isOld;
    Object.assign(fill(apply, `Apply ${counted(shown.total, "file")} to the project`), { hidden: isOld || !run.can_apply });
  }

  files.tabIndex = 0;
  const close = h("button", { onclick: () => dialog.close() }, "Close");
  const dialog = h("dialog.review", { "aria-label": "Changes", onclose: () => dialog.remove() }, title, files, h(".row", state, close, again, apply));
  document.body.append(dialog);
  dialog.showModal();
  const update = (latest, number, applied) => {
    [run, version] = [latest, number];
    if (shown && applied > shown.version) dialog.close();
    else if (shown) draw();
    else load();
  };
  return { update, close: () => dialog.close() };
}
