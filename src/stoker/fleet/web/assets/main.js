// The address is #VIEW or #VIEW/ARGUMENT. A view that has `load` is redrawn from it every few seconds.

import { h, patch } from "../dom.js";
import { onKey } from "../key.js";
import { sentence } from "../wording.js";
import * as arena from "./arena.js";
import * as leaderboard from "./leaderboard.js";
import * as submission from "./submission.js";

const REFRESH_MS = 3000;
const modules = Object.entries({ leaderboard, arena, submission });
const views = new Map(modules.map(([id, { title, create }]) => [id, { id, title, ...create() }]));
let [timer, latest] = [0, 0];

function addressed() {
  const [id, argument] = location.hash.slice(1).split("/");
  return [views.get(id) ?? views.get("leaderboard"), argument];
}

/** A link that has the focus keeps it when its row moves. */
function keepingFocus(draw) {
  const href = document.activeElement.closest("main a")?.getAttribute("href");
  draw();
  if (!href || document.activeElement.getAttribute("href") === href) return;
  document.querySelector(`main > :not([hidden]) a[href="${CSS.escape(href)}"]`)?.focus({ preventScroll: true });
}

async function refresh() {
  clearTimeout(timer);
  const [[view, argument], mine] = [addressed(), ++latest];
  const [data, error] = (await view.load?.(argument).then((loaded) => [loaded], (failure) => [null, failure])) ?? [];
  if (mine !== latest) return;
  if (data) keepingFocus(() => view.draw(data));
  const locked = error?.status === 401;
  const retry = locked && h("button", { onclick: refresh }, "Enter the key");
  patch(document.querySelector(".banner"), error ? [h("p", {}, error.code === "model_not_found" ? "The fleet has no model of that name." : sentence(error.message), retry)] : []);
  if (view.load && !locked) timer = setTimeout(refresh, REFRESH_MS);
}

function show() {
  const [current, argument] = addressed();
  for (const view of views.values()) view.element.hidden = view !== current;
  for (const link of document.querySelectorAll("header nav a")) link.ariaCurrent = link.hash === `#${current.id}` ? "page" : null;
  document.querySelector(".tools").replaceChildren(...(current.tools ?? []));
  document.title = `${current.title} · stoker fleet`;
  current.shown?.(argument);
  refresh();
}

document.querySelector("main").replaceChildren(...[...views.values()].map((view) => view.element));
addEventListener("hashchange", show);
onKey(refresh);
show();
