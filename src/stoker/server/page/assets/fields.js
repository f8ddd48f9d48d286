// A form's fields, and the line beneath one that says what is wrong with it.

import { h } from "./dom.js";

let faults = 0;

export const field = (label, control) => h("div", { class: "entered" }, h("label", { class: "field" }, label, control));

export const select = (attributes, labels, chosen) =>
  h("select", attributes, Object.entries(labels).map(([value, label]) => h("option", { value, selected: value === chosen }, label)));

/** Says `text` beside the control until it is next edited. With no text, takes that away. */
export function flag(control, text) {
  const holder = control.closest(".entered");
  holder.querySelector(".fault")?.remove();
  control.ariaInvalid = text ? "true" : null;
  control.removeAttribute("aria-describedby");
  if (!text) return;
  const id = `fault-${++faults}`;
  holder.append(h("p", { id, class: "fault", role: "alert" }, text));
  control.setAttribute("aria-describedby", id);
  control.addEventListener("input", () => flag(control), { once: true });
}

/** Takes `[control, text]` pairs, and goes to the first that has a text. Returns whether any has. */
export function flagAll(pairs) {
  for (const [control, text] of pairs) flag(control, text);
  const [first] = pairs.find(([, text]) => text) ?? [];
  first?.focus();
  first?.closest(".entered").scrollIntoView({ block: "center" });
  return Boolean(first);
}
