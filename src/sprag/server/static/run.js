// One run: a bar that stays in sight, its live trace, and below that what it needs from a person.

import { api, follow, runPath } from "./api.js";
import { reviewChanges } from "./changes.js";
import { composer } from "./composer.js";
import { badge, counted, dollars, fill, guarded, h, refill, tokens } from "./dom.js";
import { learnFrom } from "./learn.js";
import { limitCard, questionCard } from "./questions.js";
import { Trace } from "./trace.js";

const AT_WORK = ["queued", "running"];
const isOpen = (run) => [...AT_WORK, "waiting"].includes(run.status);

export async function runPage(main, { signal, info, id, options }) {
  const path = runPath(id);
  let run = await api(path, { signal }), drawn = "", asking, stale = false, version = 0, applied = 0, ending = 0, review, isSteering = false;
  const isOurs = !run.parent && !run.is_a_trial;
  const trace = new Trace(id, signal, { learn: info.can_learn && isOurs && ((step) => learnFrom(id, step)), wanted: Number(options.step) });

  async function order(verb, body = {}, key = null) {
    try {
      await api(`${path}/${verb}`, { body, key });
    } finally {
      refresh();
    }
  }
  const message = composer(id, "Message", "Send", async (text, key) => {
    await order("messages", { text, only_steer: isSteering || isOpen(run) }, key);
    isSteering = false;
    end.follow();
  });
  // What was begun as steering stays that, even if the run ends before it is sent.
  message.field.addEventListener("beforeinput", () => message.field.value || (isSteering = isOpen(run)));
  function showChanges() {
    review = reviewChanges(id, refresh);
    review.update(run, version, applied);
  }
  signal.addEventListener("abort", () => review?.close());

  const status = h("span", { role: "status" }), cost = h("b"), controls = h(".row"), facts = h("p.quiet"), question = h(""), unread = h("");
  const bar = h(".bar", { tabindex: -1 }, status, cost, controls), found = h("span.quiet", { role: "status" });
  const search = h("input.grow", { type: "search", placeholder: "Find a step", "aria-label": "Find a step", oninput: () => {
    end.leave();
    filter();
  } });
  function filter() {
    const count = trace.filter(search.value);
    fill(found, search.value.trim() && `${counted(count, "step")} found`);
  }

  function drawControls() {
    const button = (selector, label, action) => h(`button${selector}`, { onclick: guarded(action) }, label);
    const canResume = ["failed", "cancelled", "stopped"].includes(run.status) && !run.limit;
    document.title = `${run.status} · ${run.task.slice(0, 60)}`;
    fill(status, badge(run.status, run.unchecked));
    refill(controls, bar,
      !run.is_a_trial && button(run.can_apply && run.status === "completed" ? ".primary" : "", run.can_apply ? "Review and apply" : "Changes", showChanges),
      isOurs && run.planning && run.status === "completed" && button(".primary", "Carry out the plan", () => order("approvals", { approve: true, question: ending })),
      isOurs && isOpen(run) && button("", "Cancel", () => order("cancel")),
      isOurs && canResume && button("", "Resume", () => order("resume")));
  }

  function drawQuestion() {
    const unsent = question.firstChild?.unsent?.(), hadFocus = question.contains(document.activeElement);
    if (unsent) message.write([message.field.value, unsent].filter(Boolean).join("\n"));
    fill(question, isOurs && (run.question ? questionCard(run.question, order, message) : run.limit && limitCard(run.limit, order)));
    if (hadFocus || (question.firstChild && document.activeElement === bar)) (question.firstChild ?? bar).focus({ preventScroll: true });
  }

  // Controls are redrawn only when they differ, so that they keep the focus while a run streams.
  function draw() {
    fill(cost, dollars(run.cost));
    fill(facts, [run.model, counted(run.steps, "step"), tokens(run.usage), run.id].filter(Boolean).join(" · "));
    fill(unread, run.unread.map((text) => h("p.quiet.unread", `${run.question ? "The agent reads this once you have answered" : "The agent reads this next"}: ${text}`)));
    const state = JSON.stringify([run.status, run.unchecked, run.can_apply, run.planning]), asks = JSON.stringify([run.question?.seq, run.limit?.seq]);
    if (state !== drawn) drawControls();
    if (asks !== asking) drawQuestion();
    [drawn, asking] = [state, asks];
    const isInUse = message.field.value || document.activeElement === message.field;
    message.field.placeholder = isOpen(run) ? "Steer the agent" : "Continue, with a fresh allowance";
    message.hidden = !isOurs || run.model.startsWith("workflow:") || (run.question?.kind === "question" && !isInUse);
    review?.update(run, version, applied);
  }

  const fetchRun = guarded(async () => {
    while (stale) {
      stale = false;
      run = await api(path, { signal });
      draw();
    }
  }, () => {});
  function refresh() {
    stale = true;
    fetchRun();
  }
  // Some changes record no event, such as the death of the run's process.
  const looking = setInterval(() => document.hidden || refresh(), 2000);
  signal.addEventListener("abort", () => clearInterval(looking));

  const latest = h("button.latest", { hidden: true, onclick: () => end.follow() }, "↓ Follow");
  draw();
  fill(main, h("h1.title", run.task), facts, bar, h(".row.filters", search, found), trace.element, h(".dock", latest, unread, question, message));
  scrollTo(0, 0);
  const end = keepAtTheEnd(main, signal, (isFollowing) => (latest.hidden = isFollowing || !isOpen(run)));
  if (isOpen(run) && !options.step) end.follow();
  follow(id, signal, (events) => {
    events.forEach((event) => trace.add(event));
    const latestOf = (type) => events.findLast((event) => event.type === type);
    [applied, ending] = [latestOf("applied")?.seq ?? applied, latestOf("run_ended")?.seq ?? ending];
    version = Math.max(version, applied, latestOf("files_changed")?.seq ?? 0);
    if (latestOf("answered")?.text === message.field.value) message.write("");
    if (search.value) filter();
    trace.showWanted();
    if (events.some((event) => event.seq)) refresh();
  });
}

// Keeps the end of the page in view as it grows, from `follow` until the reader scrolls up.
function keepAtTheEnd(main, signal, onChange) {
  const page = document.documentElement;
  let isFollowing = false, before = 0;
  const set = (value) => onChange((isFollowing = value));
  const toTheEnd = () => isFollowing && scrollTo(0, page.scrollHeight);
  const growth = new ResizeObserver(toTheEnd);
  growth.observe(main);
  signal.addEventListener("abort", () => growth.disconnect());
  addEventListener("scroll", () => {
    const isAtTheEnd = page.scrollHeight - page.clientHeight - scrollY < 40;
    if (scrollY < before && !isAtTheEnd) set(false);
    else if (scrollY > before && isAtTheEnd) set(true);
    before = scrollY;
  }, { signal });
  return { follow: () => (set(true), toTheEnd()), leave: () => set(false) };
}
