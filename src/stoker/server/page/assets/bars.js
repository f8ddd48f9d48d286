// One answer of /v1/systemone: its verdict, and a bar for each option.

import { h } from "./dom.js";
import { count, percent } from "./format.js";

const ENDINGS = { loop: " [stopped in a loop]", budget: " [stopped at the budget]" };

function nameOf(answer, key) {
  if (answer.type === "noul") return key === "true" ? "Yes" : "No";
  return answer.type === "score" ? `${key} · ${answer.legend[key]}` : key;
}

const likeliest = (answer) => Object.entries(answer.probabilities).reduce((best, each) => (each[1] > best[1] ? each : best));

function bar(name, probability, best) {
  const fill = h("span");
  fill.style.width = `${100 * probability}%`;
  const meter = h("span", { class: "track", role: "meter", "aria-label": name, "aria-valuenow": (100 * probability).toFixed(1) }, fill);
  return h("li", { class: best && "best" }, h("span", { title: name }, name), meter, h("span", {}, percent(probability)));
}

function thoughts({ direct, tokens, chains }) {
  const [key, probability] = likeliest(direct);
  const summary = `Thought for ${count(tokens)} tokens. Before that: ${nameOf(direct, key)}, ${percent(probability)}`;
  return h("details", {}, h("summary", {}, summary), chains.map(({ text, end }) => h("p", {}, text, ENDINGS[end])));
}

/** `keys` are the options in the order in which they were asked, which an object does not keep for numbers. */
export function drawAnswer(answer, keys = Object.keys(answer.probabilities)) {
  const [best] = likeliest(answer);
  const verdict = answer.type === "score" ? `${answer.score.toFixed(2)} of ${Object.keys(answer.legend).length - 1}` : nameOf(answer, best);
  const sure = "confidence" in answer && h("span", { class: "muted" }, `confidence ${answer.confidence.toFixed(2)}`);
  return [
    h("div", { class: "bar" }, h("b", {}, verdict), sure),
    h("ul", {}, keys.map((key) => bar(nameOf(answer, key), answer.probabilities[key], key === best))),
    ...(answer.thinking ? [thoughts(answer.thinking)] : []),
  ];
}
