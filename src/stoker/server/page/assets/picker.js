// The choice of model, kept in step with what the server has.

import { h, patch } from "./dom.js";
import { shortName } from "./format.js";
import { watch } from "./monitor.js";
import { stored } from "./storage.js";

/** The choice is remembered as `name`. Until there is one, a model that is loaded is preferred, and then one that writes. */
export function createPicker(name, suits) {
  const saved = stored("localStorage", name, "");
  const element = h("select", { class: "picker", "aria-label": "Model", onchange: () => saved.write(element.value) });
  let models = new Map();

  watch(({ stats }) => {
    if (!stats) return;
    // One that only embeds or scores is offered if there is no other: a message then shows the server's reason.
    const suited = stats.models.filter(suits);
    const offered = suited.length ? suited : stats.models;
    models = new Map(offered.flatMap((each) => [each.name, ...each.adapters].map((name) => [name, each])));
    const names = [...models.keys()];
    const usual = offered.find((each) => each.loaded) ?? offered.find((each) => each.generates);
    const chosen = [element.value, saved.read(), usual?.name].find((each) => models.has(each));
    const label = new Set(names.map(shortName)).size === names.length ? shortName : String;
    patch(element, names.map((name) => h("option", { value: name }, label(name))));
    if (chosen && element.value !== chosen) element.value = chosen;
  });
  return {
    element,
    isLoaded: (model = element.value) => ["loaded", "draining"].includes(models.get(model)?.state ?? "loaded"),
    mayReadImages: () => models.get(element.value)?.reads_images !== false, // unknown until it has loaded
  };
}
