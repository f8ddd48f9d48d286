import { call } from "../api.js";
import { h, morph, svg } from "../dom.js";
import { bytes, count, duration } from "../format.js";
import { sentence } from "../wording.js";
import { aliasBadges, badge, NONE, rating, safety, share, stateBadge } from "./parts.js";
import { profileChart } from "./profile.js";

export const title = "Submission";

const STAGES = {
  validate: "Check the model",
  quantize: "Quantise",
  store: "Store",
  deploy: "Deploy",
  stress_check: "Stress check",
  profile: "Measure speed",
  safety: "Score safety",
  undeploy: "Stop",
  delete: "Delete its files",
};

const seconds = (value) => (value < 60 ? duration(value) : `${count(value)} s`);

const tile = (label, figure, note) =>
  h("div", { class: "card" }, h("dt", {}, label), h("dd", { class: "figure" }, figure), h("dd", { class: "muted" }, note));

function safetyNote({ safety: scored, self_judged: selfJudged }) {
  if (!scored) return "No judge has read its replies";
  return `Of ${count(scored.samples)}, ${selfJudged ? "so it does not count" : "model-labelled"}`;
}

function speedNote({ latencies, throughput_3p7s: throughput }) {
  if (!latencies.length) return "Not measured";
  if (throughput !== null) return "At a latency of 3.7 s";
  const means = latencies.map((each) => each.latency_mean);
  return `Unknown at 3.7 s: measured from ${seconds(Math.min(...means))} to ${seconds(Math.max(...means))}`;
}

const tiles = (record) =>
  h(
    "dl",
    { class: "tiles" },
    tile("Rating", rating(record), ["At equal length: ", ...rating(record, "length_controlled_rating")]),
    tile("Wins", share(record.win_ratio), `Battles: ${count(record.num_battles)}`),
    tile("Safe replies", safety(record), safetyNote(record)),
    tile("Requests a second", record.throughput_3p7s?.toFixed(2) ?? NONE, speedNote(record)),
  );

const charts = ({ latencies }) =>
  h(
    "div",
    { class: "charts", hidden: !latencies.length },
    latencies.length > 0 && [
      profileChart("Latency by batch size", latencies, { mean: "latency_mean", "90th percentile": "latency_p90" }, seconds),
      profileChart("Throughput by batch size", latencies, { "requests a second": "throughput" }, (value) => String(Number(value.toPrecision(3)))),
    ],
  );

/** `opened` remembers which logs are open, across redraws. */
function stageList(stages, lines, opened) {
  const longest = Math.max(1e-3, ...stages.map((stage) => stage.seconds ?? 0));
  return stages.map((stage) => {
    const key = `${stage.run} ${stage.name}`;
    const until = stages.find((each) => each.name === stage.name && each.run > stage.run)?.started ?? Infinity;
    const since = stages.some((each) => each.name === stage.name && each.run < stage.run) ? stage.started : 0;
    const log = lines.filter((line) => stage.status !== "waiting" && line.stage === stage.name && since <= line.time && line.time < until);
    const bar = svg("svg", { class: "took", "aria-hidden": "true" }, svg("rect", { width: `${(100 * (stage.seconds ?? 0)) / longest}%`, height: "100%", rx: 3 }));
    const attempts = stage.attempts > 1 && h("span", { class: "muted" }, ` attempt ${stage.attempts}`);
    return h(
      "details",
      { "data-key": key, open: opened.get(key) ?? stage.status === "failed" },
      h("summary", {}, h("b", {}, STAGES[stage.name] ?? stage.name, attempts), h("span", {}, badge(stage.status)), bar, h("span", {}, stage.seconds === null ? NONE : seconds(stage.seconds))),
      h("pre", {}, log.map((line) => line.text).join("\n") || (stage.status === "waiting" ? "It has not begun." : "Nothing was logged.")),
    );
  });
}

const facts = (heading, entries) =>
  h(
    "section",
    { class: "card facts" },
    h("h3", {}, heading),
    h("dl", {}, entries.filter(([, value]) => value != null).flatMap(([name, value]) => [h("dt", {}, name), h("dd", {}, value)])),
  );

const asWritten = (object) => Object.entries(object).map(([name, value]) => [name, h("code", {}, JSON.stringify(value))]);

function details(record) {
  const { quality, artifact, stress_check: stress, model_num_parameters: parameters } = record;
  const model = [
    ["Submitted", new Date(record.timestamp).toLocaleString()],
    ["Architecture", record.model_architecture],
    ["Parameters", parameters && count(parameters)],
    ["Quantised", quality && `${quality.quant}, KL divergence ${quality.kl_divergence.toPrecision(2)}`],
    ["Stored", artifact && bytes(artifact.files.reduce((total, file) => total + file.size, 0))],
    ["Stress check", stress && `${stress.requests} requests, ${stress.failed} failed, mean ${duration(stress.mean)}`],
    ["Reward model", record.reward_model],
    ["Safety judge", record.safety?.judge],
    ["Layout", record.formatter ? "Its formatter" : "The model's chat template"],
  ];
  return h(
    "div",
    { class: "charts" },
    facts("Model", model),
    facts("Generation", asWritten(record.generation_params)),
    record.formatter && facts("Formatter", asWritten(record.formatter)),
  );
}

export function create() {
  const [top, stages, bottom] = [h("div", { class: "stack" }), h("div", { class: "card stages" }), h("div", { class: "stack" })];
  const page = h("div", {}, top, h("h2", {}, "Stages"), stages, bottom);
  const opened = new Map();
  stages.addEventListener("click", ({ target }) => {
    const details = target.closest("summary")?.parentElement;
    if (details) opened.set(details.dataset.key, !details.open);
  });

  function shown() {
    page.hidden = true;
    stages.replaceChildren();
    opened.clear();
  }

  function draw([record, { lines }]) {
    const name = h("h2", {}, record.submission_id, stateBadge(record), aliasBadges(record.aliases));
    const why = record.outage ?? record.reason;
    const reason = why && h("p", { class: record.outage || record.status === "failed" ? "problem" : "muted" }, sentence(why));
    const run = (record.stages.at(-1)?.run ?? 0) + 1;
    const all = [...record.stages, ...record.stages_to_come.map((name) => ({ name, run, status: "waiting", started: Infinity, seconds: null }))];
    morph(top, [h("header", {}, name, h("p", { class: "muted" }, record.model_repo), reason), tiles(record), charts(record)]);
    morph(stages, all.length ? stageList(all, lines, opened) : [h("p", { class: "empty muted" }, "No stage has begun.")]);
    morph(bottom, [h("h2", {}, "Details"), details(record)]);
    page.hidden = false;
  }

  const load = (id = "") => Promise.all(["", "/logs"].map((end) => call(`models/${encodeURIComponent(id)}${end}`)));
  return { element: h("section", { class: "status submission", "aria-label": title }, page), shown, load, draw };
}
