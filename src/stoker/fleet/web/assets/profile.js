// A chart of a latency profile, by batch size.

import { ceiling } from "../chart.js";
import { h, svg } from "../dom.js";

const MOST_LABELS = 8;

/** `series` maps each line's name to its field. */
export function profileChart(title, profile, series, format) {
  const lines = Object.entries(series).filter(([, field]) => profile.every((each) => each[field] !== null));
  const top = ceiling(Math.max(1e-3, ...lines.flatMap(([, field]) => profile.map((each) => each[field]))));
  const x = (at) => (100 * (at + 0.5)) / profile.length;
  const paths = lines.flatMap(([name, field], index) => {
    const points = profile.map((each, at) => `${x(at).toFixed(2)} ${(100 - (100 * each[field]) / top).toFixed(2)}`);
    const dot = (point, at) =>
      svg("path", { class: `line dot series-${index}`, d: `M${point}h0` }, svg("title", {}, `Batch of ${profile[at].batch_size}, ${name}: ${format(profile[at][field])}`));
    return [svg("path", { class: `line series-${index}`, d: `M${points.join("L")}` }), ...points.map(dot)];
  });
  const described = profile.map((each) => `${format(each[lines[0][1]])} at ${each.batch_size}`).join(", ");
  const picture = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": `${title}: ${described}` };
  const stride = Math.ceil(profile.length / MOST_LABELS);
  return h(
    "figure",
    { class: "card chart" },
    h("figcaption", {}, h("h3", {}, title), h("div", { class: "legend" }, lines.map(([name], index) => h("span", { class: `series-${index}` }, name)))),
    h("div", { class: "scale" }, [top, top / 2, 0].map((value) => h("span", {}, value ? format(value) : "0"))),
    h("div", { class: "plot" }, svg("svg", picture, svg("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }), paths)),
    h("div", { class: "axis" }, profile.map((each, at) => h("span", {}, at % stride ? "" : each.batch_size))),
    h("div", { class: "axis label" }, h("span", {}, "Batch size: requests at once")),
  );
}
