// Talking to the server. Addresses are relative, so the dashboard works wherever its router is mounted.

const PATIENCE = 30_000;
// A browser opens six connections to a server, for all its tabs together. Those without one of these ask again and again.
const STREAMS = ["sprag-stream-1", "sprag-stream-2"];

const authorised = () => ({ Authorization: `Bearer ${localStorage.getItem("sprag-token") ?? ""}` });
const connected = (detail) => dispatchEvent(new CustomEvent("connected", { detail }));
export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
export const runPath = (id) => `runs/${encodeURIComponent(id)}`;
export const query = (values) => new URLSearchParams(Object.entries(values).filter(([, value]) => value));

// An error that is `lost` means that the request may or may not have arrived.
function lost(method) {
  connected(false);
  const text = method === "POST" ? "No answer came, so this may or may not have arrived. It is safe to press again." : "The server can't be reached.";
  return Object.assign(new Error(text), { lost: true });
}

async function request(path, options, read) {
  let response;
  try {
    response = await fetch(`api/${path}`, { ...options, headers: { ...authorised(), ...options.headers } });
    if (response.ok) {
      connected(true);
      return await read(response);
    }
  } catch (error) {
    throw error.name === "AbortError" ? error : lost(options.method);
  }
  if ([502, 503, 504].includes(response.status)) throw lost(options.method);
  if (response.status === 401) dispatchEvent(new Event("signed-out"));
  const detail = (await response.json().catch(() => ({}))).detail;
  throw Object.assign(new Error(detail ?? `The server answered ${response.status}.`), { status: response.status });
}

export function api(path, { body, signal, key, patience = PATIENCE } = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { "Idempotency-Key": key }) };
  const sending = body && { method: "POST", body: JSON.stringify(body) };
  const limited = AbortSignal.any([signal, AbortSignal.timeout(patience)].filter(Boolean));
  return request(path, { signal: limited, headers, ...sending }, (response) => response.json());
}

// An address for one of a run's images or PDFs. An <img> can't send the token.
export const mediaAddress = (id, blob) => request(`${runPath(id)}/media/${blob}`, {}, async (response) => URL.createObjectURL(await response.blob()));

// Gives `take` each batch of a run's events, once and in order, across any number of lost connections.
// EventSource can't send a token, hence fetch. A run that has ended may go on, so it is asked again now and then.
export async function follow(id, signal, take, { live = true } = {}) {
  let last = 0;
  const read = async (response) => {
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
      const frames = (rest + chunk.value).split("\n\n");
      rest = frames.pop();
      const lines = frames.flatMap((frame) => frame.split("\n")).filter((line) => line.startsWith("data: "));
      const events = lines.map((line) => JSON.parse(line.slice(6)));
      last = events.findLast((event) => event.seq)?.seq ?? last;
      if (events.length) take(events);
    }
  };
  const ask = (follow, until) => request(`${runPath(id)}/events?markdown=true&follow=${follow}&after=${last}`, { signal: until }, read);
  while (!signal.aborted) {
    try {
      if (!(live && (await withStream(signal, (until) => ask(true, until))))) await ask(false, signal);
    } catch (error) {
      if (error.status === 401 || error.status === 404) return;
    }
    await pause(document.hidden ? 3000 : 600);
  }
}

// Does the work if a stream is free, and says whether it did. The work is ended if the tab is hidden or the server lost.
async function withStream(signal, work) {
  for (const name of navigator.locks && !document.hidden ? STREAMS : []) {
    const done = await navigator.locks.request(name, { ifAvailable: true }, async (lock) => {
      if (!lock) return false;
      const ending = new AbortController(), until = AbortSignal.any([signal, ending.signal]);
      document.addEventListener("visibilitychange", () => ending.abort(), { signal: until });
      addEventListener("connected", ({ detail }) => detail || ending.abort(), { signal: until });
      await work(until).finally(() => ending.abort());
      return true;
    });
    if (done) return true;
  }
  return false;
}
