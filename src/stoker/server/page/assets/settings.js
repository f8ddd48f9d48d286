// The system prompt and sampling. An empty field is not sent, which leaves it to the model's own default.

import { h, iconButton } from "./dom.js";
import { field, flag, flagAll, select } from "./fields.js";
import { stored } from "./storage.js";

const LARGEST = Number.MAX_SAFE_INTEGER;
const between = (min, max) => [{ min, max, step: "any" }, `a number from ${min} to ${max}`];
const SAMPLING = {
  temperature: ["Temperature", ...between(0, 1000)],
  top_p: ["Top p", ...between(0, 1)],
  top_k: ["Top k", { min: 0, max: LARGEST }, "a whole number, 0 or more"],
  min_p: ["Min p", ...between(0, 1)],
  repetition_penalty: ["Repetition penalty", ...between(0.01, 1000)],
  presence_penalty: ["Presence penalty", ...between(-2, 2)],
  max_tokens: ["Max tokens", { min: 1, max: LARGEST, placeholder: "No limit" }, "a whole number, 1 or more"],
  seed: ["Seed", { min: -LARGEST, max: LARGEST, placeholder: "Random" }, "a whole number of up to 15 digits"],
};
const EFFORTS = { "": "Default", none: "Off", low: "Low", medium: "Medium", high: "High" };

export function createSettings() {
  const saved = stored("localStorage", "settings", {});
  const numbers = Object.entries(SAMPLING).map(([name, [label, limits]]) =>
    field(label, h("input", { name, type: "number", placeholder: "Default", ...limits })),
  );
  const values = () => Object.fromEntries([...new FormData(form)].filter(([, value]) => value.trim()));
  const form = h(
    "form",
    { method: "dialog", novalidate: true, oninput: () => saved.write(values()), onreset, onsubmit: (event) => check() || event.preventDefault() },
    h("div", { class: "bar" }, h("h2", { id: "settings-title" }, "Settings"), iconButton("close", "Close", () => dialog.close())),
    field("System prompt", h("textarea", { name: "system", rows: 5, placeholder: "How the model should behave" })),
    field("Reasoning", select({ name: "reasoning_effort" }, EFFORTS)),
    h("div", { class: "pairs" }, numbers),
    h("div", { class: "bar" }, h("button", { type: "reset" }, "Reset"), h("button", { class: "primary" }, "Done")),
  );
  const dialog = h("dialog", { class: "sheet", closedby: "any", "aria-labelledby": "settings-title" }, form);
  for (const [name, value] of Object.entries(saved.read())) if (form.elements[name]) form.elements[name].value = value;
  document.body.append(dialog);

  function onreset() {
    saved.write({});
    for (const control of form.querySelectorAll("[aria-invalid]")) flag(control);
  }

  /** Whether all the fields are sound. If not, the dialog opens at the first that is at fault. */
  function check() {
    const faults = Object.entries(SAMPLING).map(([name, [, , wanted]]) => [form.elements[name], !form.elements[name].validity.valid && `Enter ${wanted}.`]);
    if (!dialog.open && faults.some(([, text]) => text)) dialog.showModal();
    return !flagAll(faults);
  }

  return {
    button: iconButton("sliders", "Settings", () => dialog.showModal()),
    check,
    read() {
      const { system, ...fields } = values();
      for (const name of Object.keys(fields)) if (name in SAMPLING) fields[name] = Number(fields[name]);
      return { system, fields };
    },
    /** If the server's error is about a setting, flags that, and returns what to tell the user. */
    blame({ param, message }) {
      const label = param === "reasoning_effort" ? "Reasoning" : SAMPLING[param]?.[0];
      if (!label) return null;
      flag(form.elements[param], message.replace(param, "This"));
      return `The model does not take this value of ${label}. Change it in Settings.`;
    },
  };
}
