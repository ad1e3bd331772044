// A run's events as a list of steps. What is folded is built only when it is opened, which keeps long runs quick.

import { api, follow, mediaAddress, runPath } from "./api.js";
import { diffView } from "./changes.js";
import { asText, badge, counted, dollars, fill, folded, h, prose, runAddress, toast, tokens } from "./dom.js";

const NEW_PREFIX = {
  attempt: () => "A new attempt begins. The model is told this of the earlier ones.",
  compaction: () => "The earlier steps were compacted into a summary.",
  model: (event) => `The model is now ${event.model}.`,
  handoff: (event) => `The conversation is now with ${event.agent}.`,
};
const PURPOSES = { summary: "summing up the earlier steps", verdict: "asking whether the task is done" };
const MOMENTS = { before_tool: "before the call", after_tool: "after the call", after_edit: "after the edit", before_commit: "before the commit", before_stop: "before stopping" };
// Notes that say something about the run. The others only instruct the model, or repeat what the trace shows.
const NOTES = { circles: "The agent is going in circles, and was told so.", feedback: "That was no answer, so the agent was asked again." };
const gist = ({ input }) => asText(input.command ?? input.path ?? input.task ?? input.question ?? JSON.stringify(input)).slice(0, 300);

function linkTo(event) {
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  history.replaceState(null, "", event.target.hash);
  toast("The page's address now leads to this step.");
}

export class Trace {
  element = h(".trace");
  step = null;
  steps = 0;
  live = null;
  calls = new Map();
  children = new Map();
  // The calls by their keys, which questions name.
  keyed = new Map();
  // Each step's element and the words that it can be found by, under its number.
  found = new Map();
  // Who took each step: a subagent, or this run.
  takers = [];

  // A subagent's steps are numbered in the `top` trace. `wanted` is a step to go to when it has come.
  constructor(id, signal, { learn, wanted, top = this }) {
    Object.assign(this, { id, signal, learn, wanted, top });
  }

  // Hides all but the steps that have every word, and counts those.
  filter(text) {
    const words = text.toLowerCase().split(/\s+/).filter(Boolean);
    let count = 0;
    this.element.classList.toggle("filtered", words.length > 0);
    for (const { element, texts } of this.found.values()) {
      const matches = words.every((word) => texts.some((text) => text.includes(word)));
      element.classList.toggle("match", matches);
      count += matches;
    }
    return count;
  }

  index(element, ...texts) {
    const entry = this.top.found.get(Number(element?.closest(".step")?.dataset.item));
    entry?.texts.push(...texts.map((text) => text.toLowerCase()));
  }

  showWanted() {
    const { wanted, takers, found } = this.top, element = found.get(wanted)?.element;
    for (const [child, status] of this.children) {
      if (`${takers[wanted - 1]}~`.startsWith(`${child}~`)) status.closest("details").open = true;
    }
    if (!element) return;
    this.top.wanted = null;
    element.classList.add("wanted");
    element.focus({ preventScroll: true });
    // Steps that were out of sight get their real heights only now.
    for (const delay of [0, 100, 400]) setTimeout(() => element.scrollIntoView({ block: "center" }), delay);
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
    this.index(home, text);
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

  on_run_resumed({ message, attached }) {
    if (message) this.fromPerson("You", message, attached);
  }

  on_asked(asked) {
    this.asked = asked;
  }

  // A subagent's question is answered beside the call that started the subagent.
  on_answered({ approved, text }) {
    const { kind, place: call_key, tool } = this.asked, own = this.keyed.get(call_key);
    const call = own ?? [...this.keyed].find(([key]) => call_key.startsWith(`${key}~`))?.[1], what = own ? "" : ` ${tool} ${gist(this.asked)}`;
    const said = kind === "question" ? "You answered:" : `You ${approved ? "approved" : "denied"}${what}${text ? ":" : "."}`;
    this.aside(approved || kind === "question" ? "good" : "warn", `${said} ${text}`.trim(), call);
  }

  on_limits_raised({ max_steps, max_cost }) {
    this.outside(h(".aside.warn", `You raised the limit to ${[max_steps && counted(max_steps, "step"), max_cost && dollars(max_cost)].filter(Boolean).join(" and ")}.`));
  }

  on_text_delta({ text }) {
    if (!this.live) this.element.append((this.live = h(".card.said")));
    this.live.append(text);
  }

  on_model_called(event) {
    this.takers.push(event.child ?? this.id);
    if (event.child) return;
    const { top } = this, number = (this.steps = top === this ? this.takers.length : top.takers.indexOf(this.id, this.steps) + 1);
    const facts = [PURPOSES[event.purpose], tokens(event.usage), dollars(event.cost), `${event.seconds.toFixed(1)} s`];
    const learn = top.learn && h("button.plain.quiet", { "data-learn": true, onclick: () => top.learn(number) }, "Learn from this step");
    const link = h("a", { href: runAddress(top.id, number), onclick: linkTo }, `Step ${number}`);
    this.outside(h("section.card.step", { tabindex: -1, "data-item": number }, h(".row", h("span.quiet.grow", link, ["", ...facts.filter(Boolean)].join(" · ")), learn)));
    this.step = this.element.lastChild;
    top.found.set(number, { element: this.step, texts: [] });
    if (event.error) this.aside("bad", event.error);
  }

  on_replied({ reply, markdown, seq }) {
    if (!this.step) this.element.append((this.step = h("section.card")));
    if (reply.text.trim()) this.step.append(prose(reply.text, markdown));
    this.index(this.step, reply.text, ...reply.calls.flatMap((call) => [call.name, ...Object.values(call.input).map(asText)]));
    for (const [index, call] of reply.calls.entries()) {
      this.keyed.set(`${this.id}~${seq}.${index + 1}`, call.id);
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
    const forTheModel = (result.added ?? []).filter((part) => part.model_only);
    fill(entry.output, forTheModel.reduce((text, part) => text.replace(part.text, ""), result.text));
    this.index(entry.holder, result.text, result.is_error ? "error failed" : "");
    entry.details.classList.toggle("error", result.is_error);
    entry.details.open ||= result.is_error;
    entry.holder.append(...this.media(result.added));
  }

  on_files_changed({ changes, cause, seq, place }) {
    const files = changes.filter((change) => change.before?.blob || change.after?.blob).map((change) => change.path);
    if (!files.length) return;
    const verb = { guard: "Put back", rollback: "Put back", undo: "Undid", job: "A job changed" }[cause] ?? "Changed";
    const load = () => api(`${runPath(this.id)}/diff?event=${seq}`).then(
      (found) => found.flatMap((file) => [found.length > 1 ? h("pre.input", file.path) : [], diffView(file.diff)]).flat(),
      (error) => h("pre.bad", error.message));
    this.index(this.step, ...files);
    const open = this.steps <= 20 && files.length <= 3 && verb === "Changed";
    const home = this.calls.get(this.keyed.get(place))?.holder ?? this.step ?? this.element;
    home.append(folded("", [h("b", verb), h("span", files.slice(0, 20).join(", "))], load, open));
  }

  on_hook_ran({ name, on, outcome, output, call_id }) {
    const what = `Hook ${name} ${outcome} ${MOMENTS[on] ?? ""}`.trim();
    if (outcome === "passed") this.aside("good", `✓ ${what}`, call_id);
    else this.aside("bad", `✗ ${what}${call_id ? "" : `\n${output}`}`, call_id);
  }

  on_guard_fired({ rule, action, call_id }) {
    this.aside("bad", `✗ Guard ${rule}: ${action}`, call_id);
  }

  on_retrying({ wait, fallback }) {
    this.aside("warn", fallback ? `Trying ${fallback}.` : `Trying again in ${wait} s.`);
  }

  on_notice({ text }) {
    this.aside("warn", text);
  }

  on_note_added({ note }) {
    if (note.source === "todo") return (this.step ?? this.element).append(h("pre.todo", note.text.replace(/.*\n/, "")));
    if (note.source === "user") this.fromPerson("You", note.text);
    else if (NOTES[note.source]) this.aside("warn", NOTES[note.source]);
    else (this.step ?? this.element).append(folded(".told", "Sprag told the agent…", () => h("pre", note.text)));
  }

  on_prefix_started(event) {
    const summary = event.cause === "compaction" && event.messages.findLast((message) => message.source === "summary");
    if (summary) this.outside(h(".card", folded("", NEW_PREFIX.compaction(), () => h("pre", summary.text))));
    else if (event.cause === "attempt") this.outside(h(".card", folded("", NEW_PREFIX.attempt(), () => h("pre", event.messages.at(-1).content))));
    else if (NEW_PREFIX[event.cause]) this.outside(h(".aside.quiet", NEW_PREFIX[event.cause](event)));
  }

  on_child_started({ child, name, task, call_id }) {
    if (this.children.has(child)) return this.on_child_ended({ child, status: "running" });
    const status = h("span", badge("running"));
    const details = h("details.child", h("summary", status, h("b", call_id ? "Subagent" : name), task));
    // A child is followed only while it is open.
    let closing;
    details.addEventListener("toggle", () => {
      closing?.abort();
      details.querySelector(".trace")?.remove();
      if (!details.open) return;
      closing = new AbortController();
      const signal = AbortSignal.any([this.signal, closing.signal]), trace = new Trace(child, signal, { top: this.top });
      details.append(trace.element);
      // A step's number is known only once the top trace has heard of it.
      const waiting = [], isKnown = ({ type, child: below }) => type !== "model_called" || below || this.top.takers.includes(child, trace.steps);
      const drain = () => {
        while (waiting.length && isKnown(waiting[0])) trace.add(waiting.shift());
        trace.showWanted();
        if (waiting.length && !signal.aborted) setTimeout(drain, 200);
      };
      follow(child, signal, (events) => drain(events.forEach((event) => waiting.push(event))), { live: false });
    });
    this.children.set(child, status);
    this.index(this.calls.get(call_id)?.holder, task);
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

  on_run_ended({ status, reason, output, unchecked, markdown }) {
    if (status === "waiting") return;
    if (status === "cancelled" && !this.step) this.ending?.remove();
    const answer = status === "completed" && !this.step && output != null && h(".card", h(".quiet", "Result"), prose(asText(output), markdown));
    this.outside(h(`.aside.${status}`, status === "completed" ? (unchecked ? "Completed, unchecked: no stop check passed this work." : "Completed.") : `${status[0].toUpperCase()}${status.slice(1)}: ${reason}`));
    this.ending = status === "cancelled" ? this.element.lastChild : null;
    if (answer) this.element.append(answer);
  }
}
