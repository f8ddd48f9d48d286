// The server's API. URLs are relative, so the page also works under a proxy's sub-path.

import { askForKey, currentKey } from "./key.js";

/** `param` names the field at fault, and `body` is all that the server answered. */
export class ApiError extends Error {
  constructor(message, facts = {}) {
    super(message);
    Object.assign(this, { status: 0 }, facts);
  }
}

const LOST = "The connection to the server was lost.";

/** Each protocol has its own shape of error. */
function errorOf(body, status) {
  const { error, detail } = body ?? {};
  const invalid = Array.isArray(detail) && `${detail[0].loc.slice(1).join(".")} ${detail[0].msg}`;
  const message = invalid || (error?.message ?? error ?? detail?.message ?? detail ?? `The server answered with status ${status}.`);
  return new ApiError(message, { status, body, code: error?.code ?? detail?.error_type, param: error?.param });
}

/** `body` is an object, or JSON as text. With `seconds`, a server that is silent for so long counts as gone. */
export async function request(path, body, options = {}) {
  const { method = body ? "POST" : "GET", seconds, signal = seconds && AbortSignal.timeout(1000 * seconds) } = options;
  const key = currentKey();
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method, headers, signal, body: typeof body === "string" ? body : JSON.stringify(body) }).catch(() => {
    throw new ApiError("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status !== 401) throw errorOf(await response.json().catch(() => null), response.status);
  if (await askForKey(Boolean(key))) return request(path, body, options);
  throw new ApiError("This server needs an API key.", { status: 401 });
}

export const call = async (path, body, options) =>
  (await request(path, body, options)).json().catch(() => {
    throw new ApiError(LOST);
  });

/** The objects of a stream, each on a line that starts with `prefix`. The caller stops at the last: an end is a loss. */
export async function* stream(path, body, signal, prefix = "") {
  const reader = (await request(path, body, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError(LOST);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.trim() && each.startsWith(prefix))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice(prefix.length));
      if (chunk.error) throw errorOf(chunk, 200);
      yield chunk;
    }
  }
}
