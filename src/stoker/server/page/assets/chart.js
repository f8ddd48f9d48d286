// A line chart over time. The plot stretches with its card, so its labels are HTML and keep their size.

import { h, patch, svg } from "./dom.js";
import { HISTORY_SECONDS } from "./monitor.js";

const LEAST_SECONDS = 30;

/** The next round number: a power of two for sizes, or else 1, 2 or 5 times a power of ten. */
export function ceiling(value, binary) {
  if (binary) return 2 ** Math.ceil(Math.log2(value));
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 5, 10].find((step) => step * unit >= value);
}

/** `series` names the lines, and `least` is the lowest that the top of the scale may be. */
export function createChart({ title, series, format, tick = format, least, binary = false }) {
  const [legend, scale, span] = [h("div", { class: "legend" }), h("div", { class: "scale" }), h("span")];
  const picture = svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" });
  const plot = h("div", { class: "plot", onpointermove: point, onpointerleave: point }, picture);
  const axis = h("div", { class: "axis" }, span, h("span", {}, "now"));
  const element = h("figure", { class: "card chart" }, h("figcaption", {}, h("h3", {}, title), legend), scale, plot, axis);
  let [points, pointer] = [[], null];

  function point(event) {
    const box = plot.getBoundingClientRect();
    pointer = event.type === "pointermove" ? (100 * (event.clientX - box.left)) / box.width : null;
    if (points.length) draw(points);
  }

  /** Each point is `{ time, values }`, with a value or null for each of the series. */
  function draw(given) {
    points = given;
    const now = points.at(-1).time;
    const seconds = Math.min(HISTORY_SECONDS, Math.max(LEAST_SECONDS, now - points[0].time));
    const peak = Math.max(...points.flatMap((each) => each.values));
    const top = ceiling(Math.max(least, peak), binary);
    const [x, y] = [(each) => 100 - (100 * (now - each.time)) / seconds, (value) => 100 - (100 * value) / top];
    const nearer = (a, b) => (Math.abs(x(a) - pointer) < Math.abs(x(b) - pointer) ? a : b);
    const chosen = pointer === null ? points.at(-1) : points.reduce(nearer);
    const texts = chosen.values.map((value) => (value === null ? "–" : format(value)));

    const lines = series.flatMap((_, index) => {
      const known = points.filter((each) => each.values[index] !== null);
      if (!known.length) return [];
      const line = `M${known.map((each) => `${x(each).toFixed(2)} ${y(each.values[index]).toFixed(2)}`).join("L")}`;
      const area = svg("path", { class: `area series-${index}`, d: `${line}V100H${x(known[0]).toFixed(2)}z` });
      return [area, svg("path", { class: `line series-${index}`, d: line })];
    });
    const grid = `M0 0H100M0 50H100M0 100H100${pointer === null ? "" : `M${x(chosen)} 0V100`}`;
    patch(picture, [svg("path", { class: "grid", d: grid }), ...lines]);
    picture.ariaLabel = `${title}: now ${texts[0]} ${series[0]}, and at most ${format(peak)}`;
    patch(legend, series.map((name, index) => h("span", { class: `series-${index}` }, h("b", {}, texts[index]), ` ${name}`)));
    patch(scale, [top, top / 2, 0].map((value) => h("span", {}, value ? tick(value) : "0")));
    span.textContent = seconds < 120 ? `${Math.round(seconds)} s ago` : `${Math.round(seconds / 60)} min ago`;
  }
  return { element, draw };
}
