// The Markdown that models write, as elements. Any prefix of a text renders too, since replies arrive in pieces.

import { copyButton, h } from "./dom.js";
import { highlight } from "./highlight.js";
import { inline } from "./inline.js";
import { formula } from "./mathematics.js";

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)])(?: |$)/;
const DISPLAY = /^\s*(\$\$(?!.*\$)|\\\[(?!.*\\\]))/; // opens a formula that a later line closes
const MAX_DEPTH = 12;

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);

// Each reader takes the lines and an index, and returns an element and the index after it, or nothing.
const READERS = [code, display, heading, rule, quote, list, table, paragraph];

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [h("p", {}, lines.join("\n"))];
  const elements = [];
  for (let at = 0; at < lines.length; ) {
    let found = null;
    if (lines[at].trim()) READERS.some((read) => (found = read(lines, at, depth)));
    if (found) elements.push(found[0]);
    at = found ? found[1] : at + 1;
  }
  return elements;
}

function until(lines, from, ends) {
  let at = from;
  while (at < lines.length && !ends(lines[at], at)) at++;
  return at;
}

const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, most) => line.slice(Math.min(most, indentOf(line)));

function code(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return null;
  const end = until(lines, at + 1, (line) => line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim()));
  const text = lines.slice(at + 1, end).map((line) => dedent(line, indent.length)).join("\n");
  if (language === "math" && end < lines.length) return [h("p", {}, formula(text, text, true)), end + 1];
  const bar = h("div", { class: "bar" }, h("span", {}, language || "text"), copyButton("Copy code", () => text));
  return [h("div", { class: "code" }, bar, h("pre", { tabindex: 0 }, h("code", {}, highlight(text, language)))), end + 1];
}

/** Its lines may start as a list's do. */
function display(lines, at) {
  const [opening, mark] = DISPLAY.exec(lines[at]) ?? [];
  if (!opening) return null;
  const closing = mark === "$$" ? mark : "\\]";
  const end = until(lines, at + 1, (line, index) => line.includes(closing) || index > at + 100);
  if (!lines[end]?.includes(closing)) return null;
  const text = lines.slice(at, end + 1).join("\n");
  const close = text.indexOf(closing, opening.length);
  return [h("p", {}, formula(text.slice(0, close + 2), text.slice(opening.length, close), true), inline(text.slice(close + 2))), end + 1];
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  return marks && [h(`h${Math.min(6, marks.length + 2)}`, {}, inline(text)), at + 1]; // below the page's own
}

function rule(lines, at) {
  return RULE.test(lines[at]) && [h("hr"), at + 1];
}

function quote(lines, at, depth) {
  const end = until(lines, at, (line) => !QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return end > at && [h("blockquote", {}, blocks(inner, depth + 1)), end];
}

function list(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return null;
  const items = [];
  for (let item = first; item && !item[2] === !first[2]; item = ITEM.exec(lines[at] ?? "")) {
    // Models indent carelessly, so whatever is further in than the marker belongs to the item.
    const [marker, indent] = item;
    const end = until(lines, at + 1, (line) => line.trim() && !line.startsWith(`${indent}  `) && line[0] !== "\t");
    const rest = lines.slice(at + 1, end).map((line) => dedent(line.replace(/^\t/, " ".repeat(marker.length)), marker.length));
    items.push(h("li", {}, blocks([lines[at].slice(marker.length), ...rest], depth + 1)));
    at = end;
    if (RULE.test(lines[at] ?? "")) break;
  }
  return [first[2] ? h("ol", { start: first[2] }, items) : h("ul", {}, items), at];
}

const cellsOf = (line) =>
  line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));

const startsTable = (lines, at) =>
  lines[at].includes("|") && lines[at + 1]?.includes("|") && cellsOf(lines[at + 1]).every((cell) => /^:?-+:?$/.test(cell));

function table(lines, at) {
  if (!startsTable(lines, at)) return null;
  const sides = cellsOf(lines[at + 1]).map((cell) => cell.endsWith(":") && (cell.startsWith(":") ? "centre" : "right"));
  const row = (tag, line) => h("tr", {}, cellsOf(line).map((cell, index) => h(tag, { class: sides[index] }, inline(cell))));
  const end = until(lines, at + 2, (line) => !line.includes("|"));
  const body = lines.slice(at + 2, end).map((line) => row("td", line));
  const element = h("table", {}, h("thead", {}, row("th", lines[at])), h("tbody", {}, body));
  return [h("div", { class: "scrolls", tabindex: 0 }, element), end];
}

function paragraph(lines, at) {
  const starts = [FENCE, DISPLAY, HEADING, RULE, QUOTE, ITEM];
  const ends = (line, index) => !line.trim() || starts.some((each) => each.test(line)) || startsTable(lines, index);
  const end = until(lines, at + 1, ends);
  return [h("p", {}, inline(lines.slice(at, end).map((line) => line.trim()).join("\n"))), end];
}
