// What the views share.

import { h } from "../dom.js";

export const NONE = "–";

const TINTS = { deployed: "loaded", done: "loaded", failed: "failed", down: "failed", pending: "", running: "" };
const WORDS = { pending: "preparing", inactive: "stopped", torndown: "removed" };

export const badge = (status) => h("span", { class: `badge ${TINTS[status] ?? "unloaded"}` }, WORDS[status] ?? status);

/** A submission that is deployed may still be down. */
export const stateBadge = (record) => badge(record.outage ? "down" : record.status);

export const aliasBadges = (aliases) => aliases.map((alias) => h("span", { class: "badge alias" }, alias));

export const linkTo = (id) => h("a", { href: `#submission/${id}` }, id);

export const share = (value) => (value === null ? NONE : `${(100 * value).toFixed(1)}%`);

const giveOrTake = (text) => h("span", { class: "muted margin" }, ` ± ${text}`);

/** `name` is the field of a rating, which has a `_high` beside it. */
export const rating = (row, name = "rating") =>
  row[name] === null ? [NONE] : [String(Math.round(row[name])), giveOrTake(Math.round(row[`${name}_high`] - row[name]))];

export const safety = ({ family_friendly_score: score, family_friendly_standard_error: error, self_judged: selfJudged }) =>
  score === null ? ["Not scored"] : [share(score), giveOrTake((100 * error).toFixed(1) + (selfJudged ? ", self-judged" : ""))];

/** Each column is `[label, cell]`, where `cell` makes a row's contents. */
export const table = (columns, rows) =>
  h(
    "div",
    { class: "card scrolls" },
    h(
      "table",
      {},
      h("thead", {}, h("tr", {}, columns.map(([label]) => h("th", { scope: "col" }, label)))),
      h("tbody", {}, rows.map((row) => h("tr", {}, columns.map(([label, cell]) => h("td", { "data-label": label }, cell(row)))))),
    ),
  );
