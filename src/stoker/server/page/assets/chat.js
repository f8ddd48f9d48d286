import { createAttachments, thumbnail } from "./attachments.js";
import { announce, h, icon, iconButton } from "./dom.js";
import { watch } from "./monitor.js";
import { createPicker } from "./picker.js";
import { createReply, gather } from "./reply.js";
import { createSettings } from "./settings.js";
import { stored } from "./storage.js";

export const title = "Chat";

const REDRAW_MS = 50; // the browser may be sharing its cores with the model
const STARTERS = [
  "Explain how a hash table works",
  "Write a Python function that merges two sorted lists",
  "Compare TCP and UDP in a table",
];

export function create() {
  const [saved, picker, settings] = [stored("sessionStorage", "chat", []), createPicker(), createSettings()];
  const attachments = createAttachments(picker.mayReadImages);
  const hasKeyboard = matchMedia("(pointer: fine)").matches;
  let turns = saved.read();
  let running = null;

  const log = h("div", { class: "transcript", role: "log", "aria-live": "off", "aria-label": "Conversation" });
  const welcome = h(
    "div",
    { class: "welcome" },
    h("img", { src: "assets/icon.svg", alt: "", width: 52, height: 52 }),
    h("h2", {}, "What shall we work on?"),
    h("div", { class: "starters" }, STARTERS.map((text) => h("button", { onclick: () => ask(text) }, text))),
  );
  const scroller = h("div", { class: "scroller" }, log, welcome);
  const input = h("textarea", { rows: 1, placeholder: "Send a message", "aria-label": "Message", oninput: resize, onkeydown });
  const action = h("button", { class: "primary round" });
  const bar = h("div", { class: "bar" }, picker.element, attachments.button, action);
  const composer = h("form", { class: "composer", onsubmit, onpaste: attachments.receive }, attachments.element, input, bar);
  const element = h("section", { class: "chat", "aria-label": title, ondragover, ondrop: attachments.receive }, scroller, composer);
  watch(() => (attachments.button.hidden = !picker.mayReadImages()));

  function ondragover(event) {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  }

  function resize() {
    input.style.height = "auto";
    input.style.height = `${input.scrollHeight}px`;
  }

  function onkeydown(event) {
    if (event.key === "Escape") running?.abort();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard) return;
    event.preventDefault();
    if (!running) composer.requestSubmit();
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (running) return running.abort();
    const images = await attachments.take();
    if (!input.value.trim() && !images.length) return input.focus();
    ask(input.value, images);
    input.value = "";
    resize();
  }

  function setRunning(controller) {
    running = controller;
    action.ariaLabel = action.title = running ? "Stop" : "Send";
    action.replaceChildren(icon(running ? "stop" : "send"));
  }

  function focus() {
    if (hasKeyboard) input.focus();
  }

  function add(turn) {
    const view = createReply(turn.reply, retry);
    const images = h("div", { class: "thumbnails" }, (turn.images ?? []).map(thumbnail));
    const question = h("article", { class: "question", "aria-label": "You" }, turn.question);
    log.append(h("div", { class: "turn" }, images, question, view.element));
    return view;
  }

  function userMessage(text, images = []) {
    const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
    return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
  }

  function request(question, images) {
    const { system, fields } = settings.read();
    const earlier = turns.filter(({ reply }) => reply.content).flatMap(({ question, images, reply }) => [
      userMessage(question, images),
      { role: "assistant", content: reply.content, reasoning_content: reply.reasoning || undefined },
    ]);
    const messages = [...(system ? [{ role: "system", content: system }] : []), ...earlier, userMessage(question, images)];
    return { model: picker.element.value || undefined, messages, ...fields };
  }

  async function ask(question, images) {
    const [body, controller, reply] = [request(question, images), new AbortController(), { content: "", reasoning: "" }];
    const waiting = picker.isLoaded() ? "Reading…" : "Loading the model…";
    turns.push({ question, images, reply });
    const view = add(turns.at(-1));
    let timer = null;

    function draw(state) {
      const following = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
      clearTimeout(timer);
      timer = null;
      view.draw(state);
      if (following) scroller.scrollTop = scroller.scrollHeight;
    }

    setRunning(controller);
    draw(waiting);
    scroller.scrollTop = scroller.scrollHeight;
    focus();
    announce(waiting);
    await gather(reply, body, controller.signal, () => (timer ??= setTimeout(draw, REDRAW_MS, waiting)));
    draw(null);
    if (running !== controller) return;
    setRunning(null);
    saved.write(turns);
    if (!reply.error) announce(`Reply: ${view.element.querySelector(".answer").textContent}`);
  }

  function retry() {
    log.lastChild.remove();
    const { question, images } = turns.pop();
    ask(question, images);
  }

  function clear() {
    running?.abort();
    setRunning(null);
    saved.write((turns = []));
    log.replaceChildren();
    announce("New chat");
    focus();
  }

  for (const turn of turns) add(turn).draw();
  setRunning(null);
  function shown() {
    scroller.scrollTop = scroller.scrollHeight;
    focus();
  }
  return { element, tools: [iconButton("plus", "New chat", clear), settings.button], shown };
}
