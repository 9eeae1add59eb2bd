// Calls to the server, each with the token of the page's own address. While the server is gone, the page is frozen.
import { $, setText } from "./parts.js";

const EVERY_MS = 2000, PATIENCE_MS = 10000;
const token = new URLSearchParams(location.search).get("token");
let waiting = [], answeredAt = new Date(), isLost = false;

export const address = (path, query = {}) => `${path}?${new URLSearchParams({ ...query, token })}`;
export const post = (name, body) => call(address(`/api/${name}`), { method: "POST", body: JSON.stringify(body) });
// These two change nothing, so they are repeated until the server is back.
export const get = (name, query) => patiently(() => call(address(`/api/${name}`, query)));
export const ask = (name, body) => patiently(() => post(name, body));
export const nextAnswer = () => new Promise((resolve) => waiting.push(resolve));

async function patiently(request) {
  for (;;) {
    try {
      return await request();
    } catch (error) {
      if (!error.isLost) throw error;
      await nextAnswer();
    }
  }
}

// A refusal is thrown as an Error, with the `field` that it is about.
async function call(url, options) {
  const response = await fetch(url, options).catch(() => null);
  if (!response || response.status === 401) {
    const since = `This is how things stood at ${answeredAt.toLocaleTimeString("en-GB")}.`;
    showLoss(response ? `The server was restarted: open the address that it printed. ${since}`
      : `The server does not answer. Trying again… ${since}`);
    throw Object.assign(new Error("The server did not answer."), { isLost: true });
  }
  const answer = await response.json().catch(() => ({ error: `The server answered ${response.statusText}.` }));
  if (!response.ok) throw Object.assign(new Error(answer.error), { field: answer.field });
  return answer;
}

function showLoss(text) {
  isLost = Boolean(text);
  setText($("#offline"), text);
  for (const part of document.querySelectorAll("main, dialog form")) part.inert = isLost;
}

async function listen() {
  if (await call(address("/api/alive"), { signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => null)) {
    answeredAt = new Date();
    if (isLost) showLoss("");
    waiting.splice(0).forEach((resolve) => resolve());
  }
  setTimeout(listen, EVERY_MS);
}

listen();
