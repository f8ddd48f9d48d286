// A table that is redrawn in place. On a phone, each row becomes a card.

import { h, patch } from "./dom.js";

export const badge = (tint, text) => h("span", { class: `badge ${tint}` }, text);

/** A row's first cell: its name, over a line that may say more. */
export const named = (name, note, isFault) => [h("b", {}, name), note && h("small", { class: isFault ? "fault" : "muted" }, note)];

export function createTable(name, headings, empty) {
  const body = h("tbody");
  const head = h("thead", {}, h("tr", {}, headings.map((heading) => h("th", { scope: "col" }, heading))));
  const table = h("div", { class: "card scrolls", tabindex: 0 }, h("table", { "aria-label": name }, head, body));
  function draw(rows) {
    if (!rows.length) return patch(body, [h("tr", {}, h("td", { colspan: headings.length, class: "muted" }, empty))]);
    // Cell by cell, so that a button keeps the focus while the figures beside it change.
    const labelled = (cell, column) => h("td", { "data-label": headings[column] }, cell);
    rows.forEach((cells, index) => patch(body.rows[index] ?? body.insertRow(), cells.map(labelled)));
    while (body.rows.length > rows.length) body.deleteRow(-1);
  }
  return { elements: [h("h2", {}, name), table], draw };
}
