// Choosing the page, signing in, watching the connection, and the keyboard.

import { api, pause } from "./api.js";
import { empty, fill, h } from "./dom.js";
import { rulesPage } from "./rules.js";
import { runPage } from "./run.js";
import { runsPage } from "./runs.js";
import { spendingPage } from "./spending.js";

const main = document.querySelector("main");
const links = [...document.querySelectorAll("nav a")];
const find = (selector) => document.querySelector(selector);
let leaving = new AbortController();

async function route() {
  // The address that the server prints has the token after the #, which browsers never send.
  if (location.hash.startsWith("#token=")) {
    localStorage.setItem("sprag-token", decodeURIComponent(location.hash.slice(7)));
    history.replaceState(null, "", "#/");
  }
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  if (!localStorage.getItem("sprag-token")) return signIn();
  const [path, search] = location.hash.split("?"), [, section = "", id] = path.split("/");
  const here = `#/${section === "runs" ? "" : section}`;
  links.forEach((link) => (link.hash === here ? link.setAttribute("aria-current", "page") : link.removeAttribute("aria-current")));
  document.title = "Sprag";
  watchConnection(signal);
  try {
    const info = await api("info", { signal });
    fill(find("#where"), `${info.project} · ${info.model}`);
    const page = id ? runPage : ({ rules: rulesPage, spending: spendingPage }[section] ?? runsPage);
    await page(main, { signal, info, id: id && decodeURIComponent(id), options: Object.fromEntries(new URLSearchParams(search)) });
    if (!main.contains(document.activeElement)) main.focus({ preventScroll: true });
  } catch (error) {
    if (signal.aborted) return;
    fill(main, empty("This page can't be shown", error.message, h("a", { href: "#/" }, "Back to the runs")));
    if (error.lost) addEventListener("connected", ({ detail }) => detail && route(), { signal });
  }
}

async function watchConnection(signal) {
  while ((await pause(2000), !signal.aborted)) {
    if (!document.hidden) await api("info", { signal, patience: 8000 }).catch(() => {});
  }
}

function signIn(problem) {
  leaving.abort();
  const field = h("input.grow", { type: "password", "aria-label": "Token", required: true, pattern: "[!-~]+" });
  const onsubmit = (event) => {
    event.preventDefault();
    localStorage.setItem("sprag-token", field.value);
    route();
  };
  const hint = h("p", "Open the address that the server printed when it started, or enter its token.");
  find("#offline").hidden = true;
  fill(main, h("form.card", { onsubmit }, h("h1", "Sign in"), hint, problem && h("p.bad", problem), h(".row", field, h("button.primary", "Sign in"))));
  field.focus();
}

function move(by) {
  const items = [...main.querySelectorAll("[data-item]")].filter((item) => item.checkVisibility());
  const current = items.indexOf(document.activeElement.closest("[data-item]"));
  items[Math.max(0, Math.min(items.length - 1, current + by))]?.focus();
}

const keys = {
  j: () => move(1),
  k: () => move(-1),
  l: () => document.activeElement.closest(".step")?.querySelector("[data-learn]")?.click(),
  n: () => [...main.querySelectorAll("[data-write]")].find((field) => field.checkVisibility())?.focus(),
  "/": () => find("[type=search]")?.focus(),
  "?": () => find("#keys").showModal(),
  ...Object.fromEntries(links.map((link, index) => [index + 1, () => link.click()])),
};

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || find("dialog[open]")) return;
  if (event.target.matches("input, textarea, select")) {
    if (event.key === "Escape") main.focus({ preventScroll: true });
  } else if (keys[event.key]) {
    event.preventDefault();
    keys[event.key]();
  }
});

const root = document.documentElement;
root.dataset.theme = localStorage.getItem("sprag-theme") ?? "";
find("#theme").addEventListener("click", () => {
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("sprag-theme", (root.dataset.theme = dark ? "light" : "dark"));
});
find("#help").addEventListener("click", keys["?"]);
addEventListener("connected", ({ detail }) => (find("#offline").hidden = detail));
addEventListener("signed-out", () => signIn("That token was not accepted. The server may have restarted with a new one."));
addEventListener("hashchange", route);
route();
