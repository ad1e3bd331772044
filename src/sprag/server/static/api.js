// Talking to the server. Addresses are relative, so the dashboard works wherever its router is mounted.

const authorised = () => ({ Authorization: `Bearer ${localStorage.getItem("sprag-token") ?? ""}` });

async function checked(response) {
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("signed-out"));
  const detail = (await response.json().catch(() => ({}))).detail;
  throw Object.assign(new Error(detail ?? `The server answered ${response.status}.`), { status: response.status });
}

export async function api(path, { body, signal, headers } = {}) {
  const sending = body && { method: "POST", body: JSON.stringify(body) };
  const options = { signal, headers: { ...authorised(), "Content-Type": "application/json", ...headers }, ...sending };
  const response = await fetch(`api/${path}`, options).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server can't be reached.");
  });
  return (await checked(response)).json();
}

// An address for one of a run's images or PDFs. An <img> can't send the token.
export async function mediaAddress(id, blob) {
  const response = await checked(await fetch(`api/${runPath(id)}/media/${blob}`, { headers: authorised() }));
  return URL.createObjectURL(await response.blob());
}

export const runPath = (id) => `runs/${encodeURIComponent(id)}`;

// Gives `take` each batch of a run's events, once and in order, across any number of lost connections.
// EventSource can't send a token, hence fetch. A run that has ended may go on, so it is asked again now and then.
export async function follow(id, signal, take, connected = () => {}) {
  let last = 0;
  while (!signal.aborted) {
    try {
      const headers = { ...authorised(), "Last-Event-ID": last };
      const response = await checked(await fetch(`api/${runPath(id)}/events`, { headers, signal }));
      connected(true);
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
        const frames = (rest + chunk.value).split("\n\n");
        rest = frames.pop();
        const lines = frames.flatMap((frame) => frame.split("\n")).filter((line) => line.startsWith("data: "));
        const events = lines.map((line) => JSON.parse(line.slice(6)));
        last = events.findLast((event) => event.seq)?.seq ?? last;
        if (events.length) take(events);
      }
    } catch (error) {
      if (error.status === 401 || error.status === 404) return;
      connected(false);
    }
    await pause(1000);
  }
}

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
