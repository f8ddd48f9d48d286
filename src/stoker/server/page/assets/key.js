// The API key, which is kept for this tab only.

import { h } from "./dom.js";
import { field, flag } from "./fields.js";
import { stored } from "./storage.js";

const saved = stored("sessionStorage", "key", "");
let key = saved.read();
let asking = null;
const listeners = [];

export const currentKey = () => key;

/** Calls `listener` whenever a key is given, whichever request asked for it. */
export const onKey = (listener) => listeners.push(listener);

/** Resolves to whether a key was given. Requests that are refused together share one dialog. */
export function askForKey(wasWrong) {
  asking ??= new Promise((resolve) => {
    const input = h("input", { type: "password", required: true, pattern: "[ -~]+", autocomplete: "off" });
    const dialog = h(
      "dialog",
      { class: "prompt", "aria-labelledby": "key-title", onclose: finish },
      h(
        "form",
        { method: "dialog" },
        h("h2", { id: "key-title" }, "This server needs a key"),
        h("p", { class: "muted" }, "Enter the one that it was started with. It is kept until this tab closes."),
        field("API key", input),
        h("button", { class: "primary", value: "given" }, "Continue"),
      ),
    );
    function finish() {
      const given = dialog.returnValue === "given";
      if (given) saved.write((key = input.value.trim()));
      dialog.remove();
      asking = null;
      resolve(given);
      if (given) for (const listener of listeners) listener();
    }
    if (wasWrong) flag(input, "That key was not accepted.");
    document.body.append(dialog);
    dialog.showModal();
  });
  return asking;
}
