// The API's errors in the page's words. Theirs name fields and flags that the page does not show.

import { count } from "./format.js";

const CAUSES = {
  context_length_exceeded: "The prompt is longer than the model's context.",
  model_not_found: "The server has no such model.",
  model_load_failed: "The model could not be loaded.",
  invalid_image: "An image could not be read.",
  invalid_json: "The request is not valid JSON.",
  invalid_reply: "The model's reply broke its schema.",
  engine_error: "The engine failed.",
  401: "The key was missing or wrong.",
  403: "The caller's site or address is not allowed.",
  404: "The server has no such route.",
  405: "The route takes another method.",
  413: "The request is larger than the server takes.",
  429: "The server is busy. Try again in a moment.",
};

export const sentence = (text) => text.replace(/^[a-z](?=[a-z]*\s)/, (first) => first.toUpperCase()).replace(/[^.?!]$/, "$&.");

/** Why a request failed, from the little that the server remembers of it. */
export function cause({ status, error_code: code, error_param: param }) {
  const otherwise = status >= 500 ? "The server's log has the cause." : `The ${param ? `field ${param}` : "request"} was not accepted.`;
  return CAUSES[code] ?? CAUSES[status] ?? otherwise;
}

/** `subject` is what was sent, such as "This chat". */
export function explain({ message, code, status }, subject = "This") {
  if (["context_length_exceeded", "max_tokens_exceeded"].includes(code)) {
    const [, used, limit] = /(\d+) tokens > (\d+)/.exec(message) ?? [];
    return `${subject} is too long for the model${limit ? `: it has at least ${count(used)} tokens, and ${count(limit)} fit` : ""}.`;
  }
  if (status === 413) return `${subject} is larger than the server takes.`;
  if (status === 429) return CAUSES[429];
  if (code === "model_not_found") return "The server no longer has this model. Choose another.";
  if (code === "invalid_image") return `An image was refused: ${message.replace(/^messages\S*: /, "")}.`;
  return sentence(message);
}
