// All text goes in through textContent, so nothing in a report or from the model can act as markup.

if (location.hash.startsWith("#token=")) {
  localStorage.setItem("sprag-token", decodeURIComponent(location.hash.slice(7)));
  history.replaceState(null, "", "#");
}
const $ = (id) => document.getElementById(id);
const make = (tag, textContent, className = "") => Object.assign(document.createElement(tag), { textContent, className });
const STOPPED_EARLY = ["stopped", "failed", "cancelled", "waiting"];
const AT_WORK = ["queued", "running", "interrupted"];
let report, following, drawn, asked = 0;

async function request(path, options = {}) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("sprag-token")}`, ...options.headers };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) throw new Error("Open the address that the application printed when it started.");
  if (response.status === 413) throw new Error("That file is over 25 MB.");
  if (!response.ok) throw new Error((await response.json().catch(() => ({}))).detail ?? `The server answered ${response.status}.`);
  return response;
}

const action = (work) => async () => {
  $("problem").textContent = "";
  try {
    await work();
    await refresh();
  } catch (error) {
    $("problem").textContent = error.message;
  }
};

function finding({ severity, quotation, section, recommendation }) {
  const card = make("section", "", `finding ${severity}`), details = make("details", "");
  details.append(make("summary", `Section ${section}`));
  details.addEventListener("toggle", action(async () => {
    const { title, text } = await (await request(`api/sections/${encodeURIComponent(section)}`)).json();
    details.append(make("p", `${title}\n${text.replace(/(?<!\n)\n(?=\w)/g, " ")}`, "quiet"));
  }), { once: true });
  card.append(make("b", `${severity} risk`), make("q", quotation), make("p", recommendation), details);
  return card;
}

async function refresh() {
  const mine = ++asked, all = await (await request("api/reports")).json(), state = JSON.stringify([all, location.hash]);
  if (mine !== asked || state === drawn) return;
  drawn = state;
  const labels = [all.scripted ? "Scripted mode: no model is running, and the findings are replayed." : `Model: ${all.model}.`];
  $("labels").textContent = [...labels, all.invented ? "The building code and the sample reports are invented." : ""].join(" ");
  report = all.reports.find(({ id }) => `#${id}` === location.hash);
  $("reports").replaceChildren(...all.reports.map((each) => {
    const button = Object.assign(make("button", each.name), { ariaCurrent: each === report, onclick: () => (location.hash = each.id) });
    button.append(make("small", each.verdict, STOPPED_EARLY.includes(each.status) ? "incomplete" : ""));
    return button;
  }));
  $("samples").hidden = all.reports.length > 0 || !all.invented;
  $("report").hidden = !report;
  $("nothing").hidden = Boolean(report);
  if (report) show();
}

function show() {
  const early = STOPPED_EARLY.includes(report.status), working = AT_WORK.includes(report.status);
  $("name").textContent = report.name;
  Object.assign($("verdict"), { textContent: [report.verdict, report.reason, report.warning].filter(Boolean).join("\n"), className: early || report.warning ? "incomplete" : "" });
  Object.assign($("review"), { hidden: working, textContent: early ? "Resume review" : "Run auto-review" });
  $("stop").hidden = !working;
  $("export").hidden = $("trace-heading").hidden = !report.review;
  $("full").href = `sprag/#/runs/${report.review}`;
  $("findings").replaceChildren(...report.findings.map(finding));
  if (following?.review !== report.review) follow(report.review);
}

async function follow(review) {
  following?.abort();
  const { signal } = (following = Object.assign(new AbortController(), { review }));
  $("trace").replaceChildren();
  for (let last = 0; review && !signal.aborted; await new Promise((resolve) => setTimeout(resolve, 1000))) {
    try {
      const response = await request(`sprag/api/runs/${review}/events`, { signal, headers: { "Last-Event-ID": last } });
      let rest = "";
      for await (const chunk of response.body.pipeThrough(new TextDecoderStream())) {
        const lines = (rest + chunk).split("\n");
        rest = lines.pop();
        for (const event of lines.filter((line) => line.startsWith("data: ")).map((line) => JSON.parse(line.slice(6)))) {
          last = event.seq ?? last;
          trace(event);
        }
        if (/call_finished|run_ended|run_resumed/.test(chunk)) refresh();
      }
    } catch {
      // The connection was lost. The next one goes on from the last event seen.
    }
  }
}

function trace(event) {
  const list = $("trace"), live = list.querySelector(".live");
  if (event.type === "text_delta") (live ?? list.appendChild(make("li", "", "live"))).append(event.text);
  else live?.remove();
  if (event.type === "replied" && event.reply.text) list.append(make("li", event.reply.text));
  if (event.type === "call_started") list.append(make("li", `${event.call.name} ${Object.values(event.call.input).join(" · ")}`, "call"));
  if (event.type === "call_finished" && event.result.is_error) list.append(make("li", event.result.text, "incomplete"));
  if (event.type === "hook_ran" && event.outcome !== "passed") list.append(make("li", event.output, "incomplete"));
  list.scrollTop = list.scrollHeight;
}

const open = async (response) => (location.hash = (await response.json()).id);
$("upload").onchange = action(async () => {
  const body = new FormData();
  body.append("file", $("upload").files[0]);
  $("upload").value = "";
  await open(await request("api/reports", { method: "POST", body }));
});
$("samples").onclick = action(async () => open(await request("api/samples", { method: "POST" })));
$("review").onclick = action(() => request(`api/reports/${report.id}/review`, { method: "POST" }));
$("stop").onclick = action(() => request(`sprag/api/runs/${report.review}/cancel`, { method: "POST" }));
$("export").onclick = action(async () => {
  const href = URL.createObjectURL(await (await request(`api/reports/${report.id}/findings.csv`)).blob());
  Object.assign(make("a", ""), { href, download: `findings-${report.id}.csv` }).click();
});
onhashchange = action(() => {});
onhashchange();
setInterval(() => refresh().catch(() => {}), 3000);
