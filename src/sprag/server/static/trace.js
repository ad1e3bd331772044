// A run's events as a list of steps. What is folded is built only when it is opened, which keeps long runs quick.

import { api, follow, mediaAddress, runPath } from "./api.js";
import { badge, counted, dollars, fill, folded, h, prose, tokens } from "./dom.js";

const NEW_PREFIX = {
  compaction: () => "The earlier steps were compacted into a summary.",
  model: (event) => `The model is now ${event.model}.`,
  handoff: (event) => `The conversation is now with ${event.agent}.`,
};
const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));
const gist = ({ input }) => asText(input.command ?? input.path ?? input.task ?? input.question ?? JSON.stringify(input)).slice(0, 300);

export function diffView(diff) {
  const lines = diff.trimEnd().split("\n");
  const body = lines.slice(Math.max(1, lines.findIndex((line) => line.startsWith("@@"))));
  const kinds = { "+": ".added", "-": ".removed", "@": ".quiet" };
  return h("pre.diff", body.map((line) => h(kinds[line[0]] ?? "", line)));
}

export class Trace {
  element = h(".trace");
  step = null;
  steps = 0;
  live = null;
  calls = new Map();
  children = new Map();

  constructor(id, signal, learn) {
    Object.assign(this, { id, signal, learn });
  }

  add(event) {
    if (event.type !== "text_delta") this.live?.remove();
    if (event.type !== "text_delta") this.live = null;
    this[`on_${event.type}`]?.(event);
  }

  outside(element) {
    this.step = null;
    this.element.append(element);
  }

  // Beside its call if it has one, else in the step under way.
  aside(kind, text, callId) {
    const home = this.calls.get(callId)?.holder ?? this.step ?? this.element;
    home.append(h(`.aside.${kind}`, text));
  }

  fromPerson(label, text, attached = []) {
    const texts = attached.filter((part) => part.type === "text").map(({ text }) => folded("", text.trim().split("\n")[0], () => h("pre", text.trim())));
    this.outside(h(".card.person", h(".quiet", label), text && h(".said", text), texts, this.media(attached)));
  }

  media(parts = []) {
    return parts.filter((part) => part.type === "media").map(({ text, media_type, blob }) => {
      const isImage = media_type.startsWith("image/"), label = text.trim();
      const link = h("a.media", isImage ? { target: "_blank" } : { download: "document.pdf" }, label);
      mediaAddress(this.id, blob).then((address) => {
        link.href = address;
        if (isImage) fill(link, h("img", { src: address, alt: label }));
      }, () => link.append(" (no longer stored)"));
      return link;
    });
  }

  on_run_started({ task, attached }) {
    if (task.length > 200 || attached?.length) this.fromPerson("Task", task, attached);
  }

  on_task_prefaced({ text }) {
    this.element.append(folded("", [h("b", "Ahead of the task"), text.slice(0, 200)], () => h("pre", text)));
  }

  on_run_resumed({ message, attached }) {
    if (message) this.fromPerson("You", message, attached);
  }

  on_answered({ approved, text }) {
    this.aside(approved ? "good" : "warn", `${approved ? "You approved." : text ? "You said:" : "You denied it."} ${text}`);
  }

  on_text_delta({ text }) {
    if (!this.live) this.element.append((this.live = h(".card.said")));
    this.live.append(text);
  }

  on_model_called(event) {
    const number = ++this.steps;
    if (event.child) return;
    const facts = [`Step ${number}`, event.purpose !== "step" && event.purpose, tokens(event.usage), dollars(event.cost), `${event.seconds.toFixed(1)} s`];
    const learn = this.learn && h("button.plain.quiet", { "data-learn": true, onclick: () => this.learn(number) }, "Learn from this step");
    this.outside(h("section.card.step", { tabindex: -1, "data-item": true }, h(".row", h("span.quiet.grow", facts.filter(Boolean).join(" · ")), learn)));
    this.step = this.element.lastChild;
    if (event.error) this.aside("bad", event.error);
  }

  on_replied({ reply }) {
    if (reply.text.trim()) this.step.append(prose(reply.text));
    for (const call of reply.calls) {
      const entry = { call, output: h("pre", "No result yet.") };
      const input = () => Object.entries(entry.call.input).map(([name, value]) => `${name}: ${asText(value)}`).join("\n");
      entry.details = folded("", [h("b", call.name), h("span", gist(call))], () => [h("pre.input", input() || "No arguments."), entry.output]);
      this.step.append((entry.holder = h("", entry.details)));
      this.calls.set(call.id, entry);
    }
  }

  on_call_started({ call }) {
    Object.assign(this.calls.get(call.id) ?? {}, { call });
  }

  on_call_finished({ call_id, result }) {
    const entry = this.calls.get(call_id);
    if (!entry) return;
    fill(entry.output, result.text);
    entry.details.classList.toggle("error", result.is_error);
    entry.details.open ||= result.is_error;
    entry.holder.append(...this.media(result.added));
  }

  on_files_changed({ changes, cause, seq }) {
    const files = changes.filter((change) => change.before?.blob || change.after?.blob).map((change) => change.path);
    if (!files.length) return;
    const verb = { guard: "Put back", rollback: "Put back", undo: "Undid", job: "A job changed" }[cause] ?? "Changed";
    const load = () => api(`${runPath(this.id)}/diff?event=${seq}`).then(
      (found) => found.flatMap((file) => [found.length > 1 ? h("pre.input", file.path) : [], diffView(file.diff)]).flat(),
      (error) => h("pre.bad", error.message));
    const open = this.steps <= 20 && files.length <= 3 && verb === "Changed";
    (this.step ?? this.element).append(folded("", [h("b", verb), h("span", files.slice(0, 20).join(", "))], load, open));
  }

  on_hook_ran({ name, on, outcome, output, call_id }) {
    if (outcome === "passed") this.aside("good", `✓ Hook ${name} (${on})`, call_id);
    else this.aside("bad", `✗ Hook ${name} (${on}) ${outcome}${call_id ? "" : `\n${output}`}`, call_id);
  }

  on_guard_fired({ rule, action, call_id }) {
    this.aside("bad", `✗ Guard ${rule}: ${action}`, call_id);
  }

  on_retrying({ wait }) {
    this.aside("warn", `Trying again in ${wait} s.`);
  }

  on_notice({ text }) {
    this.aside("warn", text);
  }

  on_note_added({ note }) {
    if (note.source === "todo") return (this.step ?? this.element).append(h("pre.todo", note.text.replace(/.*\n/, "")));
    (this.step ?? this.element).append(folded("", [h("b", `Note from ${note.source}`), note.text.slice(0, 200)], () => h("pre", note.text)));
  }

  on_prefix_started(event) {
    const summary = event.cause === "compaction" && event.messages.findLast((message) => message.source === "summary");
    if (summary) this.outside(h(".card", folded("", NEW_PREFIX.compaction(), () => h("pre", summary.text))));
    else if (NEW_PREFIX[event.cause]) this.outside(h(".aside.quiet", NEW_PREFIX[event.cause](event)));
  }

  on_child_started({ child, name, task, call_id }) {
    if (this.children.has(child)) return this.on_child_ended({ child, status: "running" });
    const status = h("span", badge("running"));
    const details = h("details.child", h("summary", status, h("b", call_id ? "Subagent" : name), task));
    // A browser allows few connections to one server, so a child is followed only while it is open.
    let closing;
    details.addEventListener("toggle", () => {
      closing?.abort();
      details.querySelector(".trace")?.remove();
      if (!details.open) return;
      closing = new AbortController();
      const signal = AbortSignal.any([this.signal, closing.signal]), trace = new Trace(child, signal, null);
      details.append(trace.element);
      follow(child, signal, (events) => events.forEach((event) => trace.add(event)));
    });
    this.children.set(child, status);
    (this.calls.get(call_id)?.holder ?? this.element).append(details);
  }

  on_child_ended({ child, status }) {
    fill(this.children.get(child) ?? h(""), badge(status));
  }

  on_step_started({ name }) {
    if (this.children.has(name)) return;
    const details = h("details.child", h("summary", h("span", badge("running")), h("b", name), "step"));
    this.children.set(name, details.firstChild.firstChild);
    this.element.append(details);
  }

  on_step_finished({ name, output, error }) {
    this.on_child_ended({ child: name, status: error ? "failed" : "completed" });
    this.children.get(name)?.closest("details").append(h("pre", error || asText(output)));
  }

  on_applied({ paths }) {
    this.outside(h(".aside.good", `Applied ${counted(paths.length, "file")} to the project.`));
  }

  on_run_ended({ status, reason, output, unchecked }) {
    if (status === "waiting") return;
    const answer = status === "completed" && !this.step && output != null && h(".card", h(".quiet", "Result"), prose(asText(output)));
    this.outside(h(`.aside.${status}`, status === "completed" ? (unchecked ? "Completed, unchecked: no stop check passed this work." : "Completed.") : `${status[0].toUpperCase()}${status.slice(1)}: ${reason}`));
    if (answer) this.element.append(answer);
  }
}
