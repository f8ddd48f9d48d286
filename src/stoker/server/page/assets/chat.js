// The chat that is open: its transcript and its message box. A reply goes on while another chat is open.

import { deleteChat, loadChat, migrate, newChat, newId, saveChat, saveReply } from "./archive.js";
import { createAttachments, thumbnail } from "./attachments.js";
import { createChatList } from "./chats.js";
import { messagesOf } from "./conversation.js";
import { announce, createProblem, h, icon, iconButton, ignoreSecondClick, onEscape } from "./dom.js";
import { watch } from "./monitor.js";
import { createPicker } from "./picker.js";
import { better, createReply, gather, newReply } from "./reply.js";
import { createSettings } from "./settings.js";
import { stored } from "./storage.js";
import { explain } from "./wording.js";

export const title = "Chat";

const [REDRAW_MS, SAVE_MS] = [50, 500]; // the browser may be sharing its cores with the model
const PASSING = [0, 401, 429]; // statuses that say nothing against the message. A reload gives the first
const ONLY_TEXT = "This model reads only text. Remove the images, or choose another model.";
const STARTERS = [
  "Explain how a hash table works",
  "Write a Python function that merges two sorted lists",
  "Compare TCP and UDP in a table",
];

/** Calls `action` at most once in `ms`, at the end of that time. */
function throttled(action, ms) {
  let timer = null;
  return () => (timer ??= setTimeout(() => ((timer = null), action()), ms));
}

const refusesImages = (error) => error?.code === "unsupported_value" && /^messages.*\.type$/.test(error.param);

export function create() {
  const [picker, settings, list] = [createPicker("model", (model) => model.generates), createSettings(), createChatList({ open, remove })];
  const attachments = createAttachments(picker.mayReadImages, (attached) => save(Object.assign(chat, { attached }), { attached: true }));
  const [lastOpen, unsaved] = [stored("sessionStorage", "open-chat", null), createProblem()];
  const hasKeyboard = matchMedia("(pointer: fine)").matches;
  const live = new Map(); // by id, the chats with a reply under way, or with changes that could not be saved
  let chat = newChat(lastOpen.read() ?? newId());

  const log = h("div", { class: "transcript", role: "log", "aria-live": "off", "aria-label": "Conversation" });
  const none = h("p", { class: "muted", hidden: true }, "The server has no model yet. ", h("a", { href: "#models" }, "Pull one"), " to begin.");
  const welcome = h(
    "div",
    { class: "welcome" },
    h("img", { src: "assets/icon.svg", alt: "", width: 52, height: 52 }),
    h("h2", {}, "What shall we work on?"),
    none,
    h("div", { class: "starters" }, STARTERS.map((text) => h("button", { onclick: () => chat.running || (settings.check() && ask(text, [])) }, text))),
  );
  const scroller = h("div", { class: "scroller" }, log, welcome);
  const input = h("textarea", { rows: 1, placeholder: "Send a message", "aria-label": "Message", disabled: true, oninput, onkeydown });
  const action = h("button", { class: "primary round", onclick: ignoreSecondClick });
  const bar = h("div", { class: "bar" }, picker.element, settings.button, attachments.button, action);
  const composer = h("form", { class: "composer", onsubmit, onpaste: attachments.receive }, unsaved.element, attachments.element, input, bar);
  const pane = h("div", { class: "chat", ondragover, ondrop: attachments.receive }, scroller, composer);
  const element = h("section", { class: "with-chats", "aria-label": title }, list.element, pane);

  function ondragover(event) {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  }

  function resize() {
    input.style.height = "auto";
    input.style.height = `${input.scrollHeight}px`;
  }

  function oninput() {
    chat.draft = input.value;
    save(chat);
    resize();
  }

  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard) return;
    event.preventDefault();
    if (!chat.running) composer.requestSubmit();
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (chat.running) return chat.running.stop();
    await attachments.whenRead();
    const { draft, attached, running } = chat;
    if (running || (!draft.trim() && !attached.length)) return input.focus();
    if (attached.length && !picker.mayReadImages()) return attachments.complain(ONLY_TEXT);
    if (!settings.check()) return;
    Object.assign(chat, { draft: "", attached: [] });
    drawComposer();
    ask(draft, attached);
  }

  function couldNotSave(owner) {
    live.set(owner.id, Object.assign(owner, { unsaved: true }));
    drawAction();
  }

  /** After a failure, the whole chat is written, since room may have been made. */
  function save(owner, changes) {
    const whole = owner.unsaved && changes && { ...changes, attached: true, added: owner.turns };
    const saved = () => {
      if (whole) owner.unsaved = false;
      drawAction();
      list.refresh();
    };
    saveChat(owner, whole || changes).then(saved, () => couldNotSave(owner));
  }

  function drawComposer() {
    input.value = chat.draft;
    attachments.show(chat.attached);
    attachments.complain("");
    resize();
  }

  function drawAction() {
    const label = chat.running ? "Stop" : "Send";
    if (action.title !== label) action.replaceChildren(icon(label.toLowerCase()));
    action.ariaLabel = action.title = label;
    unsaved.say(chat.unsaved && "This chat could not be saved, and will be lost with this tab. The browser's storage is full or turned off.");
  }

  function drawTurn(turn) {
    const following = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
    if (chat.turns.includes(turn)) turn.view.draw(turn.attempt && chat.running.waiting());
    if (following) scroller.scrollTop = scroller.scrollHeight;
  }

  function add(turn) {
    turn.view = createReply(turn, { retry: () => chat.running || (settings.check() && answer(chat, turn)), edit: () => edit(turn) });
    const images = h("div", { class: "thumbnails" }, turn.images.map(thumbnail));
    const question = h("article", { class: "question", "aria-label": "You" }, turn.question);
    turn.view.draw(turn.attempt && chat.running.waiting());
    log.append(h("div", { class: "turn" }, images, question, turn.view.element));
  }

  function shown() {
    resize();
    scroller.scrollTop = scroller.scrollHeight;
    if (hasKeyboard) input.focus();
  }

  function show(next) {
    chat = next;
    lastOpen.write(chat.id);
    list.mark(chat.id);
    log.replaceChildren();
    chat.turns.forEach(add);
    input.disabled = false;
    drawComposer();
    drawAction();
    shown();
  }

  async function open(id) {
    show(live.get(id) ?? (await loadChat(id)));
  }

  function remove(id) {
    Object.assign(live.get(id) ?? {}, { deleted: true }).running?.stop();
    live.delete(id);
    if (id === chat.id) show(newChat());
    deleteChat(id).then(list.refresh);
  }

  /** Takes a message that has no answer back into the box, before whatever is there. */
  function edit(turn) {
    chat.turns = chat.turns.filter((each) => each !== turn);
    chat.draft = [turn.question, chat.draft].filter(Boolean).join("\n\n");
    chat.attached = [...turn.images, ...chat.attached];
    save(chat, { attached: true, removed: [turn] });
    show(chat);
  }

  function ask(question, images) {
    const turn = { id: newId(), question, images, reply: newReply() };
    chat.turns.push(turn);
    save(chat, { attached: true, added: [turn] });
    add(turn);
    answer(chat, turn);
  }

  /** For the last turn, whose reply stays until an attempt betters it. */
  async function answer(owner, turn) {
    const [controller, model, { system, fields }] = [new AbortController(), picker.element.value || undefined, settings.read()];
    const reading = turn.images.length ? `Reading the image${turn.images.length > 1 ? "s" : ""}…` : "Reading…";
    const waiting = () => (picker.isLoaded(model) ? reading : "Loading the model…");
    const keep = () => owner.deleted || saveReply(owner, turn, better(turn.attempt ?? turn.reply, turn.reply)).catch(() => couldNotSave(owner));
    const [redraw, keepSoon] = [throttled(() => drawTurn(turn), REDRAW_MS), throttled(() => turn.attempt && keep(), SAVE_MS)];
    const mayOmitImages = !turn.images.length && owner.turns.some((each) => each.images.length);

    function attempt(withoutImages) {
      Object.assign(turn, { attempt: { ...newReply(), withoutImages }, setback: null });
      const body = { model, messages: messagesOf(owner.turns, system, !withoutImages), ...fields };
      return gather(turn.attempt, body, controller.signal, () => (redraw(), keepSoon()));
    }

    live.set(owner.id, Object.assign(owner, { running: { stop: () => controller.abort(), waiting, keep } }));
    const first = attempt(mayOmitImages && !picker.mayReadImages());
    drawAction();
    drawTurn(turn);
    shown();
    announce(waiting());
    let error = await first;
    if (refusesImages(error) && mayOmitImages) error = await attempt(true); // the model had not loaded, so nobody knew
    const reply = turn.attempt;
    const problem = error && (refusesImages(error) ? ONLY_TEXT : (settings.blame(error) ?? explain(error, "This chat")));
    if (error && !PASSING.includes(error.status)) reply.error = problem;
    Object.assign(turn, { reply: better(reply, turn.reply), attempt: null });
    turn.setback = turn.reply === reply ? problem : `${problem ?? "The retry did not finish."} The earlier reply is kept.`;
    owner.running = null;
    drawAction();
    drawTurn(turn);
    if (!error && owner === chat) announce(`Reply: ${turn.view.element.querySelector(".answer").textContent}`);
    await keep();
    if (!owner.running && !owner.unsaved) live.delete(owner.id);
  }

  watch(({ stats }) => {
    none.hidden = stats?.models.length !== 0;
    attachments.button.hidden = !picker.mayReadImages();
    if (chat.running) drawTurn(chat.turns.at(-1));
  });
  addEventListener("resize", resize);
  onEscape(element, () => chat.running?.stop());
  document.addEventListener("visibilitychange", () => live.forEach((each) => each.running?.keep()));
  addEventListener("beforeunload", (event) => [...live.values()].some((each) => each.unsaved) && event.preventDefault());
  lastOpen.write(chat.id);
  drawAction();
  migrate(chat.id).then(async (unmoved) => {
    if (unmoved) couldNotSave(unmoved);
    show(unmoved ?? (await loadChat(chat.id).catch(() => chat)));
  });

  function begin() {
    show(newChat());
    announce("New chat");
  }
  return { element, tools: [list.button, iconButton("plus", "New chat", begin)], shown };
}
