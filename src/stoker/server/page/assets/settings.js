// The system prompt and sampling. An empty field is not sent, which leaves it to the model's own default.

import { h, iconButton } from "./dom.js";
import { stored } from "./storage.js";

const SAMPLING = {
  temperature: ["Temperature", { min: 0, step: "any" }],
  top_p: ["Top p", { min: 0, max: 1, step: "any" }],
  top_k: ["Top k", { min: 0 }],
  min_p: ["Min p", { min: 0, max: 1, step: "any" }],
  repetition_penalty: ["Repetition penalty", { min: 0, step: "any" }],
  presence_penalty: ["Presence penalty", { min: -2, max: 2, step: "any" }],
  max_tokens: ["Max tokens", { min: 1, placeholder: "No limit" }],
  seed: ["Seed", { placeholder: "Random" }],
};

export function createSettings() {
  const saved = stored("localStorage", "settings", {});
  const field = (label, control) => h("label", { class: "field" }, label, control);
  const numbers = Object.entries(SAMPLING).map(([name, [label, limits]]) =>
    field(label, h("input", { name, type: "number", placeholder: "Default", ...limits })),
  );
  const efforts = { "": "Default", none: "Off", low: "Low", medium: "Medium", high: "High" };
  const options = Object.entries(efforts).map(([value, label]) => h("option", { value }, label));
  const values = () => Object.fromEntries([...new FormData(form)].filter(([, value]) => value.trim()));
  const form = h(
    "form",
    { method: "dialog", oninput: () => saved.write(values()), onreset: () => saved.write({}) },
    h("div", { class: "bar" }, h("h2", { id: "settings-title" }, "Settings"), iconButton("close", "Close", () => dialog.close())),
    field("System prompt", h("textarea", { name: "system", rows: 5, placeholder: "How the model should behave" })),
    field("Reasoning", h("select", { name: "reasoning_effort" }, options)),
    h("div", { class: "pairs" }, numbers),
    h("div", { class: "bar" }, h("button", { type: "reset" }, "Reset"), h("button", { class: "primary" }, "Done")),
  );
  const dialog = h("dialog", { class: "sheet", closedby: "any", "aria-labelledby": "settings-title" }, form);
  for (const [name, value] of Object.entries(saved.read())) if (form.elements[name]) form.elements[name].value = value;
  document.body.append(dialog);

  return {
    button: iconButton("sliders", "Settings", () => dialog.showModal()),
    read() {
      const { system, ...fields } = values();
      for (const name of Object.keys(fields)) if (name in SAMPLING) fields[name] = Number(fields[name]);
      return { system, fields };
    },
  };
}
