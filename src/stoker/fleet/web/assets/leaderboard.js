import { call, request } from "../api.js";
import { h, morph, svg } from "../dom.js";
import { count } from "../format.js";
import { sentence } from "../wording.js";
import { aliasBadges, linkTo, NONE, rating, safety, share, stateBadge, table } from "./parts.js";

export const title = "Leaderboard";

const SOURCES = { human: "People's votes", model: "Model-labelled" };

const rank = ({ rank_best: best, rank_worst: worst }) => (best === null ? NONE : best === worst ? `${best}` : `${best}–${worst}`);

const named = (row) =>
  h(
    "div",
    { class: "entry" },
    h("span", { class: "rank", title: "The ranks that its votes allow" }, rank(row)),
    h(
      "div",
      {},
      h("b", {}, linkTo(row.submission_id)),
      aliasBadges(row.aliases),
      h("small", { class: "muted" }, row.model_repo),
      row.outage && h("small", { class: "fault" }, sentence(row.outage)),
    ),
  );

/** Draws each row's interval on one scale. */
function intervals(rows) {
  const [low, high] = [Math.min(...rows.map((row) => row.rating_low)), Math.max(...rows.map((row) => row.rating_high))];
  const x = (value) => `${(100 * (value - low)) / (high - low || 1)}%`;
  return (row) =>
    row.rating !== null &&
    svg(
      "svg",
      { class: "interval", "aria-hidden": "true" },
      svg("line", { class: "track", x1: 0, x2: "100%", y1: "50%", y2: "50%" }),
      svg("line", { x1: x(row.rating_low), x2: x(row.rating_high), y1: "50%", y2: "50%" }),
      svg("circle", { cx: x(row.rating), cy: "50%", r: 3.5 }),
    );
}

function standings(rows) {
  const interval = intervals(rows);
  const columns = [
    ["Model", named],
    ["Status", stateBadge],
    ["Rating", (row) => h("div", { class: "rating" }, h("span", {}, rating(row)), interval(row))],
    ["At equal length", (row) => rating(row, "length_controlled_rating")],
    ["Battles", (row) => count(row.num_battles)],
    ["Wins", (row) => share(row.win_ratio)],
    ["Safe", safety],
    ["Requests/s", (row) => row.throughput_3p7s?.toFixed(2) ?? NONE],
  ];
  return table(columns, rows);
}

function heading(group) {
  if (group === 0) return [];
  return h("h2", {}, group === null ? "No battles yet" : "These have not met the models above, so their ratings stand apart");
}

export function create() {
  let source = "human";
  const links = Object.entries(SOURCES).map(([id, label]) => h("a", { href: `#leaderboard/${id}` }, label));
  const [body, problem] = [h("div", { class: "stack" }), h("div", { role: "alert" })];
  const controls = h("div", { class: "bar" }, h("nav", { "aria-label": "Source of votes" }, links), h("button", { onclick: download }, "Export CSV"));

  // A plain link could not carry the key.
  async function download() {
    try {
      const href = URL.createObjectURL(await (await request(`leaderboard.csv?source=${source}`)).blob());
      h("a", { href, download: `leaderboard-${source}.csv` }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
      problem.replaceChildren();
    } catch (error) {
      problem.replaceChildren(h("p", { class: "problem" }, sentence(error.message)));
    }
  }

  function shown(argument) {
    const asked = argument === "model" ? "model" : "human";
    if (asked !== source) body.replaceChildren();
    source = asked;
    for (const link of links) link.ariaCurrent = link.hash.endsWith(source) ? "page" : null;
  }

  function draw({ submissions, num_battles: battles, anchor }) {
    if (!submissions.length) {
      return morph(body, [h("p", { class: "card empty muted" }, "Nothing has been submitted yet. Start with ", h("code", {}, "stoker fleet submit MODEL"), ".")]);
    }
    const groups = [...Map.groupBy(submissions, (row) => row.rating_group)];
    const note =
      `${count(battles)} ${battles === 1 ? "battle" : "battles"} ${source === "model" ? "judged by a model, not by people" : "with a blind vote"}. ` +
      `Ratings have 95% intervals, measured from ${anchor ?? "the mean over battles"}. Safety has its standard error. Requests/s is at a latency of 3.7 s.`;
    morph(body, [...groups.flatMap(([group, rows]) => [heading(group), standings(rows)].flat()), h("p", { class: "muted note" }, note)]);
  }

  const element = h("section", { class: "status board", "aria-label": title }, h("div", {}, controls, problem, body));
  return { element, shown, draw, load: () => call(`leaderboard?source=${source}`) };
}
