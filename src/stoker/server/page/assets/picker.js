// The choice of model, kept in step with what the server has.

import { h, patch } from "./dom.js";
import { shortName } from "./format.js";
import { watch } from "./monitor.js";
import { stored } from "./storage.js";

export function createPicker(suits = (model) => model.generates) {
  const saved = stored("localStorage", "model", "");
  const element = h("select", { class: "picker", "aria-label": "Model", onchange: () => saved.write(element.value) });
  let models = new Map();

  watch(({ stats }) => {
    if (!stats) return;
    // One that only embeds or scores is offered if there is no other: a message then shows the server's reason.
    const chatting = stats.models.filter(suits);
    const offered = chatting.length ? chatting : stats.models;
    models = new Map(offered.flatMap((each) => [each.name, ...each.adapters].map((name) => [name, each])));
    const [names, chosen] = [[...models.keys()], element.value || saved.read()];
    const label = new Set(names.map(shortName)).size === names.length ? shortName : String;
    patch(element, names.map((name) => h("option", { value: name }, label(name))));
    if (models.has(chosen) && element.value !== chosen) element.value = chosen;
  });
  return {
    element,
    isLoaded: () => (models.get(element.value)?.state ?? "loaded") === "loaded",
    mayReadImages: () => models.get(element.value)?.reads_images !== false, // unknown until it has loaded
  };
}
