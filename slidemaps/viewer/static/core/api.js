// Requests to the viewer's server.

export class ApiError extends Error {
  constructor({ error, isStale }) {
    super(error);
    this.isStale = isStale;
  }
}

export class ConnectionError extends Error {}

export const isCancelled = (error) => error.name === "AbortError";

export const buildApiUrl = (path, fields) => `api/${path}?${new URLSearchParams(fields)}`;

export async function sendRequest(url, options = {}) {
  let response, body;
  try {
    response = await fetch(url, options);
    const isJson = response.headers.get("Content-Type")?.startsWith("application/json");
    body = isJson ? await response.json() : undefined;
  } catch (error) {
    if (isCancelled(error)) throw error;
    throw new ConnectionError("the viewer has stopped, or the connection to it is lost");
  }
  options.signal?.throwIfAborted();
  if (response.ok) return body;
  if (body) throw new ApiError(body);
  throw new ConnectionError(
    response.status === 404
      ? "the viewer was started again, under a new address; reload this page to go there"
      : `the connection to the viewer is lost (status ${response.status})`,
  );
}

const controllers = new Map();

/** Abort the previous request to `path`, so a slow response never replaces a newer one. */
export function fetchLatest(path, fields = {}) {
  cancelRequests(path);
  controllers.set(path, new AbortController());
  return sendRequest(buildApiUrl(path, fields), { signal: controllers.get(path).signal });
}

export function cancelRequests(...paths) {
  for (const path of paths) controllers.get(path)?.abort();
}

export function postJson(path, fields) {
  const headers = { "Content-Type": "application/json" };
  return sendRequest(`api/${path}`, { method: "POST", headers, body: JSON.stringify(fields) });
}
