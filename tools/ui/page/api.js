// Calls to the server. Each carries the token of the page's own address.
const token = new URLSearchParams(location.search).get("token");

export const address = (path, query = {}) => `${path}?${new URLSearchParams({ ...query, token })}`;
export const get = (name, query) => call(address(`/api/${name}`, query));
export const post = (name, body) => call(address(`/api/${name}`), { method: "POST", body: JSON.stringify(body) });

// A refusal is thrown as an Error, with the `field` that it is about.
async function call(url, options) {
  const response = await fetch(url, options).catch(() => null);
  const offline = !response || response.status === 401;
  document.getElementById("offline").hidden = !offline;
  if (offline) throw new Error("The server does not answer. If it was restarted, open the address that it printed.");
  const answer = await response.json().catch(() => ({ error: `The server answered ${response.statusText}.` }));
  if (!response.ok) throw Object.assign(new Error(answer.error), { field: answer.field });
  return answer;
}
