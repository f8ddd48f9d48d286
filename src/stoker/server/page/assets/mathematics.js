// A formula shows as its source until the server has turned it into MathML, and stays so if it cannot.

import { call } from "./api.js";
import { fill, h } from "./dom.js";

const AT_ONCE = 64;
const trees = new Map(); // by key: a tree, or null for a formula that cannot be drawn
const wanted = new Map();
let asking = false;

function element([tag, { style, ...attributes }, children]) {
  const made = document.createElementNS("http://www.w3.org/1998/Math/MathML", tag);
  if (style) made.style.cssText = style; // the content policy forbids the attribute
  return fill(made, attributes, children.map((child) => (typeof child === "string" ? child : element(child))));
}

async function ask() {
  while (wanted.size) {
    const batch = [...wanted].slice(0, AT_ONCE);
    const answer = await call("page/formulas?rescan=false", { formulas: batch.map(([, each]) => each) }).catch(() => null);
    if (!answer) break; // they are asked for again with the next formula
    batch.forEach(([key], index) => {
      trees.set(key, answer.formulas[index]);
      wanted.delete(key);
    });
    for (const holder of document.querySelectorAll(".formula:not(:has(math))")) draw(holder);
  }
  asking = false;
}

function draw(holder) {
  const tree = trees.get(holder.dataset.key);
  if (tree) holder.replaceChildren(element(tree));
  return holder;
}

/** `source` is the formula with its delimiters. */
export function formula(source, latex, display) {
  const key = `${Number(display)}${latex}`;
  if (!trees.has(key)) {
    wanted.set(key, { latex, display });
    if (!asking) setTimeout(ask);
    asking = true;
  }
  return draw(h("span", { class: display ? "formula display" : "formula", "data-key": key }, source));
}
