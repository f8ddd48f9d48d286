// The server's API. URLs are relative, so the page also works under a proxy's sub-path.

import { askForKey, currentKey } from "./key.js";

export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

export async function request(path, body, signal) {
  const key = currentKey();
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const options = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(path, { headers, signal, ...options }).catch(() => {
    throw new ApiError("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    if (await askForKey(Boolean(key))) return request(path, body, signal);
    throw new ApiError("This server needs an API key.", 401);
  }
  const reply = await response.json().catch(() => null);
  const detail = reply?.detail; // as /v1/systemone words its errors
  const message = Array.isArray(detail) ? `${detail[0].loc.slice(1).join(".")} ${detail[0].msg}` : (detail?.message ?? detail);
  throw new ApiError(reply?.error?.message ?? message ?? `The server answered with status ${response.status}.`, response.status);
}

export const call = async (path, body) => (await request(path, body)).json();

/** The chunks of a chat completion. */
export async function* streamChat(body, signal) {
  // A message can be sent before the picker has heard what models there are.
  const model = body.model ?? (await call("v1/models")).data[0].id;
  const streamed = { ...body, model, stream: true, stream_options: { include_usage: true } };
  const response = await request("v1/chat/completions", streamed, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection was lost before the reply ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
}
