// The list of saved chats: beside the chat on a wide screen, and over it on a narrow one.

import { listChats } from "./archive.js";
import { h, iconButton, patch } from "./dom.js";

/** `open` and `remove` take a chat's id. */
export function createChatList({ open, remove }) {
  const list = h("ul");
  const element = h("aside", { class: "chats", "aria-label": "Saved chats" }, h("h2", {}, "Chats"), list);
  const button = iconButton("list", "Saved chats", () => unfold(button.ariaExpanded !== "true"));
  let current = null;

  function unfold(unfolded) {
    button.ariaExpanded = String(unfolded);
    element.classList.toggle("unfolded", unfolded);
  }

  const row = ({ id, title }) =>
    h(
      "li",
      { "data-id": id, "aria-current": id === current && "true" },
      h("button", { title, onclick: () => open(id) }, title),
      iconButton("trash", `Delete: ${title}`, () => confirm(`Delete the chat “${title}”? This cannot be undone.`) && remove(id)),
    );

  async function refresh() {
    const chats = await listChats().catch(() => []);
    patch(list, chats.length ? chats.map(row) : [h("li", { class: "muted" }, "Chats are saved here, in this browser.")]);
  }

  function mark(id) {
    current = id;
    unfold(false);
    refresh();
  }

  button.classList.add("narrow");
  addEventListener("focus", refresh); // another tab may have added one
  return { element, button, refresh, mark };
}
