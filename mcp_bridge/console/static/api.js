// Requests to the bridge, and the bearer token that authenticates them.

const TOKEN_STORAGE_KEY = "toolmesh.token";

/** The mesh's base URL, without a trailing slash. */
export const baseUrl = new URL("..", location.href).href.slice(0, -1);

export const credentials = {
  get: () => sessionStorage.getItem(TOKEN_STORAGE_KEY) ?? localStorage.getItem(TOKEN_STORAGE_KEY),
  // An API key never expires, so it is stored per tab. A session token expires, so tabs share it.
  storeApiKey: (apiKey) => sessionStorage.setItem(TOKEN_STORAGE_KEY, apiKey),
  storeSession(token) {
    sessionStorage.removeItem(TOKEN_STORAGE_KEY);
    localStorage.setItem(TOKEN_STORAGE_KEY, token);
  },
  clear: () => (sessionStorage.getItem(TOKEN_STORAGE_KEY) ? sessionStorage : localStorage).removeItem(TOKEN_STORAGE_KEY),
};

/** Parses JSON, preserving unsafe integers as raw JSON for `JSON.stringify`. */
export const parseJson = (text) =>
  JSON.parse(text, (_, value, context) =>
    context && Number.isInteger(value) && !Number.isSafeInteger(value)
      ? JSON.rawJSON(context.source)
      : value);

export async function sendRequest(path, { body, signal, token = credentials.get() } = {}) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  if (body) Object.assign(headers, { "Content-Type": "application/json", Prefer: "keep-alive" });
  let response, payload;
  try {
    response = await fetch(path, { method: body ? "POST" : "GET", headers, body, signal });
    payload = parseJson(await response.text());
  } catch {
    signal?.throwIfAborted();
    throw new Error(response ? `The mesh returned HTTP ${response.status}.` : "The mesh cannot be reached.");
  }
  let { status } = response;
  // A slow response is padded with whitespace to keep it open, so its status is in the body.
  if (response.headers.get("Preference-Applied") === "keep-alive") ({ status, body: payload } = payload);
  if (status < 300) return payload;
  const message = payload.detail ?? payload.error?.message ?? `The mesh returned HTTP ${status}.`;
  if (status === 401 && token && token === credentials.get()) {
    credentials.clear();
    dispatchEvent(new CustomEvent("signedout", { detail: message }));
  }
  throw new Error(message);
}

export const getJson = (name, query, signal) =>
  sendRequest(`api/${name}?${new URLSearchParams(query)}`, { signal });

/** `argumentsText` is a JSON string, and is sent verbatim. */
export function postJson(name, fields, argumentsText, signal) {
  let body = JSON.stringify(fields);
  if (argumentsText) body = `${body.slice(0, -1)},"arguments":${argumentsText}}`;
  return sendRequest(`api/${name}`, { body, signal });
}

/** Runs `callback` now, then every `intervalMs` while the tab is visible, until `signal` aborts. */
export async function startPolling(callback, onError, signal, intervalMs = 2000) {
  for (let isFirst = true; !signal.aborted; isFirst = false) {
    try {
      if (isFirst || !document.hidden) await callback();
    } catch (error) {
      if (!signal.aborted) onError(error);
    }
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
  }
}
