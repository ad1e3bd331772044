// All text goes in through textContent, so nothing in a report or from the model can act as markup.

const $ = (id) => document.getElementById(id);
const make = (tag, textContent, className = "") => Object.assign(document.createElement(tag), { textContent, className });
const dated = (time) => (time ? new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" }) : "Undated");
const STOPPED_EARLY = ["stopped", "failed", "cancelled", "waiting"];
const AT_WORK = ["queued", "running", "interrupted"];
let report, review, contents, following, trouble = "", latestAction = 0, latestAsked = 0, latestDrawn = 0;
const drawn = {};

// Whether a part of the page differs from what it was last drawn from. What doesn't is left open, scrolled and focused.
const hasChanged = (part, ...state) => drawn[part] !== (drawn[part] = JSON.stringify(state));

function disconnected(text) {
  $("connection").textContent = text;
  return Object.assign(new Error(text), { isShown: true });
}

async function request(path, options = {}) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("sprag-token")}`, ...options.headers };
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : disconnected("The application can't be reached, so this page may be out of date.");
  });
  if (response.status === 401) throw disconnected("The application has a new address since it started. Paste the one that it printed into this tab.");
  $("connection").textContent = "";
  if (response.status === 413) throw new Error("That file is over 25 MB.");
  if (!response.ok) throw new Error((await response.json().catch(() => ({}))).detail ?? `The server answered ${response.status}.`);
  return response;
}
const json = async (path, method = "GET", body = null) => (await request(`api/${path}`, { method, body })).json();

const reporting = (work) => async (event) => {
  $("problem").textContent = "";
  try {
    await work(event);
  } catch (error) {
    if (!error.isShown) $("problem").textContent = error.message;
  }
};

// `work` gets the report and the review that were shown when it was asked for, and may give a place to show next.
// No action waits for another, so the place is shown only if the user has done nothing else since.
// The second half of a double click is dropped, since another button may be under it by then.
const action = (work) => reporting(async (event) => {
  if (event.detail > 1) return;
  const mine = ++latestAction, place = await work(report, review);
  if (place && mine === latestAction) history.pushState(null, "", `#${place}`);
  await refresh();
});

// Answers can come in any order. One is drawn unless a later one already has been.
async function refresh() {
  const mine = ++latestAsked, [id, wanted] = location.hash.slice(1).split("/"), all = await json("reports");
  const chosen = all.reports.find((each) => String(each.id) === id), listed = chosen?.reviews.find((each) => each.id === wanted) ?? chosen?.reviews[0];
  const loaded = listed && (await json(`reports/${id}/reviews/${listed.id}`)), key = chosen && `${id} ${chosen.added}`;
  const text = chosen && (contents?.key === key ? contents : { key, ...(await json(`reports/${id}`)) });
  if (mine < latestDrawn) return;
  latestDrawn = mine;
  [report, review, contents] = [chosen, loaded, text];
  const labels = [all.scripted ? "Scripted mode: no model is running, and the findings are replayed." : `Model: ${all.model}.`];
  $("labels").textContent = [...labels, all.invented ? "The building code and the sample reports are invented." : ""].join(" ");
  $("samples").hidden = all.reports.length > 0 || !all.invented;
  $("report").hidden = !report;
  $("nothing").hidden = Boolean(report);
  if (hasChanged("list", all.reports, id)) showList(all.reports);
  if (report) showReport();
  if (following?.review !== review?.id) follow(review?.id);
  if (hasChanged("chosen", key) && report) reveal();
}

const isIncomplete = (each) => STOPPED_EARLY.includes(each?.status) || Boolean(each?.gaps);

function showList(reports) {
  const focused = [...$("reports").children].indexOf(document.activeElement);
  $("reports").replaceChildren(...reports.map((each) => {
    const button = Object.assign(make("button", each.name), { ariaCurrent: each === report, onclick: () => (location.hash = each.id) }), [latest] = each.reviews;
    button.append(make("small", `No. ${each.id}, ${dated(each.added)}`), make("small", latest?.verdict ?? "Not reviewed", isIncomplete(latest) ? "incomplete" : ""));
    return button;
  }));
  $("reports").children[focused]?.focus({ preventScroll: true });
}

function reveal() {
  $("reports").scrollTop = $("reports").querySelector("[aria-current=true]").offsetTop - 20;
  $("verdict").scrollIntoView({ block: "nearest" });
  $("name").scrollIntoView({ block: "nearest" });
}

function showReport() {
  const isAtWork = AT_WORK.includes(review?.status), anyAtWork = report.reviews.some((each) => AT_WORK.includes(each.status));
  const lines = review ? [review.verdict, isAtWork ? trouble : review.reason, review.gaps] : ["Not reviewed", report.warning];
  $("name").textContent = report.name;
  const verdict = lines.filter(Boolean).join("\n"), className = isIncomplete(review) || report.warning || (isAtWork && trouble) ? "incomplete" : "";
  if (hasChanged("verdict", verdict, className)) Object.assign($("verdict"), { textContent: verdict, className });
  $("review").hidden = $("remove").hidden = anyAtWork;
  $("stop").hidden = !isAtWork;
  $("resume").hidden = anyAtWork || !STOPPED_EARLY.includes(review?.status);
  $("export").hidden = $("trace-heading").hidden = !review;
  $("reviews").hidden = report.reviews.length < 2;
  $("full").href = `sprag/#/runs/${review?.id}`;
  if (hasChanged("reviews", report.reviews, review?.id)) {
    $("reviews").replaceChildren(...report.reviews.map((each) => new Option(`${dated(each.started)}: ${each.verdict}`, each.id, false, each.id === review.id)));
  }
  const findings = review?.findings ?? [];
  if (hasChanged("findings", contents.key, review?.id)) $("findings").replaceChildren();
  $("findings").append(...findings.slice($("findings").children.length).map(card));
  if (hasChanged("text", contents.key, findings)) showText(findings);
}

function card({ id, severity, quotation, section, recommendation, place, picture }) {
  const element = make("section", "", `finding ${severity}`), details = make("details", ""), rule = make("p", "", "quiet");
  details.append(make("summary", `Section ${section}`), rule);
  details.ontoggle = reporting(async () => {
    if (rule.textContent) return;
    const { title, text } = await json(`sections/${encodeURIComponent(section)}`);
    rule.textContent = `${title}\n${text.replace(/(?<!\n)\n(?=\w)/g, " ")}`;
  });
  const show = Object.assign(make("button", `Show in the report${place && `: ${place}`}`), { onclick: () => {
    const marks = [...$("text").querySelectorAll("mark")].filter((mark) => mark.classList.toggle("chosen", mark.findings.includes(id)));
    const target = picture ? Object.assign($("text").querySelector(`[data-picture="${picture}"]`), { open: true }) : marks[0];
    target.scrollIntoView({ block: "nearest" });
  } });
  element.append(make("b", `${severity} risk`), make("q", quotation), show, make("p", recommendation), details);
  return element;
}

// The text, cut wherever a page or a quotation starts or ends. Positions count characters as Python does.
function showText(findings) {
  const characters = [...contents.text], quoted = findings.filter(({ picture }) => !picture), { scrollTop } = $("text");
  const cuts = [...new Set([0, ...contents.pages, ...quoted.flatMap(({ starts, ends }) => [starts, ends])])].sort((a, b) => a - b);
  const pieces = cuts.flatMap((from, index) => {
    const text = characters.slice(from, cuts[index + 1]).join(""), page = contents.pages.indexOf(from) + 1;
    const own = quoted.filter(({ starts, ends }) => starts <= from && from < ends).map(({ id }) => id);
    return [...(page ? [make("h3", `Page ${page}`)] : []), own.length ? Object.assign(make("mark", text), { findings: own }) : text];
  });
  contents.shown ??= contents.pictures.map(({ name }, index) => pictureOf(report.id, index + 1, name));
  $("text").replaceChildren(...pieces, ...contents.shown);
  $("text").scrollTop = scrollTop;
}

function pictureOf(id, number, name) {
  const details = make("details", ""), image = Object.assign(new Image(), { alt: name });
  details.dataset.picture = number;
  details.append(make("summary", `See ${name}`), image);
  details.ontoggle = reporting(async () => (image.src ||= URL.createObjectURL(await (await request(`api/reports/${id}/pictures/${number}`)).blob())));
  return details;
}

async function follow(review) {
  following?.abort();
  const { signal } = (following = Object.assign(new AbortController(), { review }));
  $("trace").replaceChildren();
  trouble = "";
  for (let last = 0; review && !signal.aborted; await new Promise((resolve) => setTimeout(resolve, 500))) {
    try {
      const response = await request(`sprag/api/runs/${review}/events?follow=false`, { signal, headers: { "Last-Event-ID": last } });
      let rest = "";
      for await (const chunk of response.body.pipeThrough(new TextDecoderStream())) {
        const lines = (rest + chunk).split("\n");
        rest = lines.pop();
        for (const event of lines.filter((line) => line.startsWith("data: ")).map((line) => JSON.parse(line.slice(6)))) {
          last = event.seq ?? last;
          trace(event);
        }
        if (/call_finished|run_ended|run_resumed|model_called/.test(chunk)) refresh().catch(() => {});
      }
    } catch {
      // The connection was lost. The next one goes on from the last event seen.
    }
  }
}

function trace(event) {
  const list = $("trace");
  if (event.type === "replied" && event.reply.text) list.append(make("li", event.reply.text));
  if (event.type === "call_started") list.append(make("li", `${event.call.name} ${Object.values(event.call.input).join(" · ")}`, "call"));
  if (event.type === "call_finished" && event.result.is_error) list.append(make("li", event.result.text, "incomplete"));
  if (event.type === "hook_ran" && event.outcome !== "passed") list.append(make("li", event.output, "incomplete"));
  if (event.type === "model_called") trouble = event.error ? `The model is failing, and is being tried again: ${event.error}` : "";
  list.scrollTop = list.scrollHeight;
}

$("upload").onchange = action(async () => {
  const body = new FormData();
  body.append("file", $("upload").files[0]);
  $("upload").value = "";
  return (await json("reports", "POST", body)).id;
});
$("samples").onclick = action(async () => (await json("samples", "POST")).id);
$("review").onclick = action(async (report) => `${report.id}/${(await json(`reports/${report.id}/review`, "POST")).id}`);
$("resume").onclick = action(async (report, review) => {
  await request(`api/reports/${report.id}/reviews/${review.id}/resume`, { method: "POST" });
});
$("stop").onclick = action(async (_, review) => {
  await request(`sprag/api/runs/${review.id}/cancel`, { method: "POST" });
});
$("reviews").onchange = () => (location.hash = `${report.id}/${$("reviews").value}`);
$("remove").onclick = action(async (report) => {
  if (confirm(`Remove ${report.name} and its reviews? This can't be undone.`)) await request(`api/reports/${report.id}`, { method: "DELETE" });
});
$("export").onclick = action(async (report, review) => {
  const href = URL.createObjectURL(await (await request(`api/reports/${report.id}/findings.csv?review=${review.id}`)).blob());
  Object.assign(make("a", ""), { href, download: `findings-${report.id}-${review.id}.csv` }).click();
});

onhashchange = reporting(() => {
  latestAction++;
  if (location.hash.startsWith("#token=")) {
    localStorage.setItem("sprag-token", decodeURIComponent(location.hash.slice(7)));
    history.replaceState(null, "", `#${report?.id ?? ""}`);
  }
  return refresh();
});
onhashchange();
setInterval(() => refresh().catch(() => {}), 2000);
