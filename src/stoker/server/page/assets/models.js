// The server's models, by Ollama's routes: pull one, load or unload it, and remove it.

import { call, request, stream } from "./api.js";
import { announce, h, ignoreSecondClick } from "./dom.js";
import { field, flag, flagAll } from "./fields.js";
import { bytes } from "./format.js";
import { poll, watch } from "./monitor.js";
import { stored } from "./storage.js";
import { badge, createTable, named } from "./table.js";
import { explain } from "./wording.js";

export const title = "Models";

const ABILITIES = { completion: "text", embedding: "embeddings", vision: "images", thinking: "reasoning", insert: "code completion" };
const STORES = { Ollama: "In Ollama's store", "LM Studio": "In LM Studio's store", settings: "Named in the settings file" };

export function create() {
  const table = createTable("Models", ["Model", "State", "Size", "Format", "Abilities", "Actions"], "There are none yet. Pull one above.");
  const form = createPull();
  const given = h("p", { class: "muted" }, "This server has only the models that it was given. To pull and remove models, start it with none.");
  const content = h("div", { hidden: true }, form, given, table.elements);
  const gone = h("p", { class: "empty muted", hidden: true }, "The models cannot be listed while the server does not answer.");
  const element = h("section", { class: "status models", "aria-label": title }, content, gone);
  const faults = new Map(); // by model, why the last thing asked of it failed
  let [latest, cards, listed] = [null, new Map(), null];

  function control(label, name, path, method) {
    async function onclick(event) {
      if (event.detail > 1 || (method === "DELETE" && !confirm(`Remove ${name} from the server's disk?`))) return;
      faults.delete(name);
      await request(path, { model: name }, { method }).catch((error) => faults.set(name, explain(error)));
      poll();
    }
    return h("button", { onclick, "aria-label": `${label}: ${name}` }, label);
  }

  function row({ name, state, loaded, failure }) {
    const { size, details, capabilities = [], store, removable, fits = true } = cards.get(name) ?? {};
    const fault = faults.get(name) ?? failure ?? (!fits && "It needs more memory than the server has.");
    const busy = ["waiting", "loading", "draining"].includes(state);
    return [
      named(name, fault || STORES[store], fault),
      badge(state, state),
      size ? bytes(size) : "–",
      details ? `${details.parameter_size} · ${details.quantization_level}` : "–",
      capabilities.map((each) => ABILITIES[each] ?? each).join(", ") || "–",
      [
        !busy && (loaded ? control("Unload", name, "v1/models/unload") : control("Load", name, "v1/models/load")),
        removable && control("Remove", name, "api/delete", "DELETE"),
      ],
    ];
  }

  /** The cards are read from the models' files, so only when the names change. */
  async function list(names) {
    listed = names;
    const tags = await call("api/tags").catch(() => (listed = null));
    if (!tags) return;
    cards = new Map(tags.models.map((each) => [each.name, each]));
    draw();
  }

  function draw() {
    const stats = latest?.stats;
    [content.hidden, gone.hidden] = [!stats, !latest?.error];
    if (!stats || element.hidden) return;
    [form.hidden, given.hidden] = [!stats.library, stats.library];
    table.draw(stats.models.map(row));
    const names = JSON.stringify([stats.started, stats.models.map((each) => each.name)]);
    if (names !== listed) list(names);
  }

  watch((news) => {
    latest = news;
    draw();
  });
  return { element, shown: draw };
}

function createPull() {
  const saved = stored("sessionStorage", "pull", "");
  const input = h("input", { value: saved.read(), placeholder: "HuggingFaceTB/SmolLM2-360M-Instruct", autocapitalize: "off", spellcheck: "false", onkeydown });
  const action = h("button", { class: "primary", onclick: ignoreSecondClick }, "Pull");
  const [meter, note] = [h("progress", { "aria-label": "Download", hidden: true }), h("p", { class: "muted" })];
  let running = null;

  function onkeydown(event) {
    if (running && event.key === "Enter") event.preventDefault(); // it would press Stop
  }

  function setRunning(controller, text) {
    running = controller;
    [action.textContent, input.readOnly, meter.hidden, note.textContent] = [running ? "Stop" : "Pull", Boolean(running), !running, text];
    meter.removeAttribute("value");
  }

  async function pull(model, signal) {
    for await (const { status, total, completed = 0 } of stream("api/pull", { model }, signal)) {
      if (status === "success") return;
      if (!total) continue;
      meter.value = completed / total;
      note.textContent = `${status.replace(/^pulling /, "")}: ${bytes(completed)} of ${bytes(total)}`;
    }
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (running) return running.abort();
    const [model, controller] = [input.value.trim(), new AbortController()];
    if (flagAll([[input, !model && "Enter a model's name on Hugging Face, as owner/name."]])) return;
    setRunning(controller, "Looking it up…");
    const error = await pull(model, controller.signal).catch((failure) => failure);
    if (controller.signal.aborted) return setRunning(null, "Stopped. Pull it again to go on from there.");
    setRunning(null, error ? "" : `Pulled ${model}.`);
    if (error) return flag(input, explain(error));
    saved.write((input.value = ""));
    announce(note.textContent);
    poll();
  }

  addEventListener("beforeunload", (event) => running && event.preventDefault()); // the download stops with the page
  const asking = h("div", { class: "bar" }, field("Hugging Face model", input), action);
  return h("form", { class: "card pull", onsubmit, oninput: () => saved.write(input.value) }, asking, meter, note);
}
