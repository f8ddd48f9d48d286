import { call } from "./api.js";
import { createChart } from "./chart.js";
import { h, patch } from "./dom.js";
import { bytes, count, duration, percent, rate, shortName } from "./format.js";
import { watch } from "./monitor.js";
import { badge, createTable, named } from "./table.js";
import { cause, explain } from "./wording.js";

export const title = "Status";

const SMOOTHING = 2; // polls
const MOST_REQUESTS = 20;

function perSecond(amount) {
  return (sample, index, history) => {
    const before = history[Math.max(0, index - SMOOTHING)];
    return [index ? Math.max(0, amount(sample) - amount(before)) / (sample.time - before.time) : null];
  };
}

const SPEED = { series: ["tokens/s"], format: rate, tick: count, least: 10 };
const CHARTS = [
  { title: "Generation", ...SPEED, values: perSecond((sample) => sample.generated) },
  { title: "Prefill", ...SPEED, values: perSecond((sample) => sample.prompt - sample.cached) },
  {
    title: "Cache hits",
    series: ["of prompt tokens so far"],
    format: percent,
    least: 1,
    values: ({ prompt, cached }) => [prompt ? cached / prompt : null],
  },
  {
    title: "Memory",
    series: ["resident", "KV cache"],
    format: bytes,
    least: 2 ** 28,
    binary: true,
    values: ({ resident, cache }) => [resident, cache],
  },
];

export function create() {
  const [tiles, problem] = [h("dl", { class: "tiles" }), h("div", { role: "alert" })];
  const charts = CHARTS.map((chart) => ({ ...createChart(chart), values: chart.values }));
  const models = createTable("Models", ["Model", "State", "Context", "KV cache", "Generated", "Actions"], "None has been used yet.");
  const requests = createTable(
    "Recent requests",
    ["Model", "Status", "Time", "Prompt", "Cached", "Prefill", "Generated", "Tokens/s"],
    "None yet.",
  );
  const plots = h("div", { class: "charts" }, charts.map((chart) => chart.element));
  const content = h("div", {}, h("h2", { class: "unseen" }, "Activity"), tiles, plots, models.elements, problem, requests.elements);
  const gone = h("p", { class: "empty muted", hidden: true }, "There are no figures while the server does not answer.");
  const element = h("section", { class: "status", "aria-label": title }, content, gone);
  let latest = null;

  function control(label, path, model) {
    const failed = (error) => problem.replaceChildren(h("p", { class: "problem" }, explain(error)));
    const onclick = () => call(path, { model }).then(() => problem.replaceChildren(), failed);
    return h("button", { onclick, "aria-label": `${label}: ${model}` }, label);
  }

  const modelRow = (model) => [
    named(model.name, model.failure, true),
    badge(model.state, model.state),
    count(model.context),
    model.loaded ? `${bytes(model.cache_used_bytes)} of ${bytes(model.cache_total_bytes)}` : "–",
    count(model.generated_tokens),
    model.loaded
      ? [control("Flush cache", "v1/cache/flush", model.name), control("Unload", "v1/models/unload", model.name)]
      : control("Load", "v1/models/load", model.name),
  ];

  function draw() {
    [content.hidden, gone.hidden] = [!latest?.stats, !latest?.error];
    if (content.hidden || element.hidden) return;
    const [{ stats, history }, now] = [latest, latest.history.at(-1)];
    patch(tiles, [
      tile("Running", count(now.running), `${count(now.waiting)} waiting`),
      tile("Requests", count(stats.requests), `${count(stats.refusals)} refused, ${count(stats.failures)} failed`),
      tile("Tokens generated", count(now.generated), `from ${count(now.prompt)} in prompts`),
      tile("Uptime", duration(Math.max(1, stats.time - stats.started)), `stoker ${stats.version}`),
    ]);
    for (const chart of charts) chart.draw(history.map((each, index) => ({ time: each.time, values: chart.values(each, index, history) })));
    // Of a library, only those that have been asked for. The Models view has them all.
    models.draw(stats.models.filter((each) => !stats.library || each.loads || each.state !== "unloaded").map(modelRow));
    const recent = [...stats.recent, ...stats.recent_without_model].sort((a, b) => b.time - a.time);
    requests.draw(recent.slice(0, MOST_REQUESTS).map(requestRow));
  }

  watch((news) => {
    latest = news;
    draw();
  });
  return { element, shown: draw };
}

const tile = (name, value, note) =>
  h("div", { class: "card" }, h("dt", {}, name), h("dd", { class: "figure" }, value), h("dd", { class: "muted" }, note));

function requestRow(request) {
  const shown = (field, format) => (request[field] == null ? "–" : format(request[field]));
  const faulty = ["failed", `${request.status < 500 ? "refused" : "failed"} · ${request.status}`];
  const outcome = { 200: ["loaded", "ok"], 499: ["unloaded", "cancelled"] }[request.status] ?? faulty;
  return [
    named(request.model ? shortName(request.model) : `${request.method} ${request.path}`, outcome === faulty && cause(request)),
    badge(...outcome),
    new Date(1000 * request.time).toLocaleTimeString(),
    shown("prompt_tokens", count),
    shown("cached_tokens", count),
    shown("prefill_seconds", duration),
    shown("generated_tokens", count),
    shown("decode_tokens_per_second", rate),
  ];
}
