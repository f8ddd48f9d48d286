// A view is a module with a `title` and a `create()` that returns its `element` and, for the header, its `tools`.

import * as chat from "./chat.js";
import * as decide from "./decide.js";
import { h, patch } from "./dom.js";
import * as models from "./models.js";
import { poll, watch } from "./monitor.js";
import * as status from "./status.js";

const views = Object.entries({ chat, decide, models, status }).map(([id, { title, create }]) => ({
  title,
  link: h("a", { href: `#${id}` }, title),
  ...create(),
}));

function show() {
  const current = views.find((view) => view.link.hash === location.hash) ?? views[0];
  for (const view of views) {
    view.element.hidden = view !== current;
    view.link.ariaCurrent = view === current ? "page" : null;
  }
  document.querySelector(".tools").replaceChildren(...(current.tools ?? []));
  document.title = `${current.title} · stoker`;
  current.shown?.();
}

watch(({ error }) => {
  const retry = error?.status === 401 && h("button", { onclick: poll }, "Enter the key");
  patch(document.querySelector(".banner"), error ? [h("p", {}, error.message, retry)] : []);
});
document.querySelector("nav").append(...views.map((view) => view.link));
document.querySelector("main").replaceChildren(...views.map((view) => view.element));
addEventListener("hashchange", show);
show();
poll();
