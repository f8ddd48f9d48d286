// Every element is made here, and strings only ever become text nodes.

const ICONS = {
  send: "M12 19V5M6 11l6-6 6 6",
  stop: "M8 8h8v8H8z",
  plus: "M12 5v14M5 12h14",
  close: "M6 6l12 12M18 6L6 18",
  sliders: "M4 8h9M19 8h1M4 16h1M11 16h9M16 5.5a2.5 2.5 0 1 0 .01 0M8 13.5a2.5 2.5 0 1 0 .01 0",
  copy: "M11 9h7a2 2 0 0 1 2 2v7a2 2 0 0 1-2 2h-7a2 2 0 0 1-2-2v-7a2 2 0 0 1 2-2M15 5a1 1 0 0 0-1-1H6a2 2 0 0 0-2 2v8a1 1 0 0 0 1 1",
  image: "M6 4h12a2 2 0 0 1 2 2v12a2 2 0 0 1-2 2H6a2 2 0 0 1-2-2V6a2 2 0 0 1 2-2M5 19l9-8 6 5M9 8a1 1 0 1 0 .01 0",
  list: "M4 7h16M4 12h16M4 17h10",
  trash: "M5 7h14M10 4h4M7 7l1 13h8l1-13",
  edit: "M4 20l1-4L16 5l3 3L8 19z",
  done: "M5 13l4 4L19 7",
  retry: "M19.5 14a8 8 0 1 1-1.5-7.5L20 9M20 4v5h-5",
};

export function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat()) if (child != null && child !== false) element.append(child);
  return element;
}

export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const icon = (name) =>
  svg("svg", { class: `icon ${name}`, viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: ICONS[name] }));

export const iconButton = (name, label, onclick) =>
  h("button", { type: "button", class: "quiet", "aria-label": label, title: label, onclick }, icon(name));

/** Replaces only the children that differ, so that selection, focus and scrolling survive in the others. */
export function patch(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

/** As `patch`, but an element is edited and not replaced. It keeps its listeners, so they must not depend on its content. */
export function morph(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) return parent.append(child);
    if (old.isEqualNode(child)) return;
    if (old.nodeName !== child.nodeName || !old.attributes) return old.replaceWith(child);
    for (const name of old.getAttributeNames()) if (!child.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of child.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    morph(old, [...child.childNodes]);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

/** A line for an error, which shows while it has a text. */
export function createProblem() {
  const element = h("p", { class: "problem", role: "alert", hidden: true });
  return { element, say: (text) => Object.assign(element, { textContent: text || "", hidden: !text }) };
}

/** For a button that turns from Send to Stop: the second click of a double click would undo the first. */
export const ignoreSecondClick = (event) => event.detail > 1 && event.preventDefault();

/** Calls `action` at Escape, wherever the focus is, while `view` shows and no dialog does. */
export function onEscape(view, action) {
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing && !view.hidden && !document.querySelector("dialog[open]")) action();
  });
}

export function announce(text) {
  document.getElementById("announcer").textContent = text;
}

export function copyButton(label, text) {
  const button = iconButton("copy", label, async () => {
    if (!(await copy(text()))) return announce("Could not copy");
    announce("Copied");
    button.replaceChildren(icon("done"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1500);
  });
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page served over plain HTTP to another machine has no clipboard API.
    const [holder, focused] = [h("textarea", { class: "unseen" }, text), document.activeElement];
    document.body.append(holder);
    holder.select();
    const copied = document.execCommand("copy");
    holder.remove();
    focused?.focus();
    return copied;
  }
}
