// The saved chats, in IndexedDB, which has room for images. Each part of a chat is a record of its own, so that a
// keystroke or a token writes no image again, and two tabs that add to one chat keep each other's turns.

import { stored } from "./storage.js";

const VERSION = 1;
const STORES = ["chats", "attached", "questions", "replies"]; // every key is an array that starts with the chat's id

const settled = (request) =>
  new Promise((resolve, reject) => Object.assign(request, { onsuccess: () => resolve(request.result), onerror: () => reject(request.error) }));

let database = null;
const opened = new Promise((resolve) => {
  const opening = indexedDB.open("stoker", VERSION);
  opening.onupgradeneeded = () => STORES.forEach((name) => opening.result.createObjectStore(name));
  resolve(settled(opening));
}).then((result) => (database = Object.assign(result, { onversionchange: () => result.close() })), () => null);

const partsOf = (id) => IDBKeyRange.bound([id], [id, []]);

/** Commits before it returns, so that a write has the best chance to outlive a page that is closing. */
async function write(change) {
  if (!database) await opened;
  const transaction = database.transaction(STORES, "readwrite");
  change(Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)])));
  transaction.commit();
  await new Promise((oncomplete, onabort) => Object.assign(transaction, { oncomplete, onabort }));
}

const read = async (name, range) => ((await opened) ? settled(database.transaction(name).objectStore(name).getAll(range)) : []);

/** Ids sort by time. `crypto.randomUUID` is missing from a page served over plain HTTP. */
export const newId = () => `${Date.now().toString(36).padStart(9, "0")}-${Math.random().toString(36).slice(2)}`;

export const newChat = (id = newId()) => ({ id, draft: "", attached: [], turns: [] });

/** Each has `id`, `title` and `updated`. The latest come first. */
export const listChats = async () => (await read("chats")).sort((a, b) => b.updated - a.updated);

export async function loadChat(id) {
  await recovered;
  const [[head], [attached = []], questions, replies] = await Promise.all(STORES.map((name) => read(name, partsOf(id))));
  const byTurn = new Map(replies.map(({ turn, reply }) => [turn, reply]));
  return { id, draft: head?.draft ?? "", attached, turns: questions.map((turn) => ({ ...turn, reply: byTurn.get(turn.id) })) };
}

const putReply = ({ replies }, chat, turn, reply) => replies.put({ turn: turn.id, reply }, [chat.id, turn.id]);

/** Saves the draft, and the list's entry, which an empty chat does not have. The options name what else has changed. */
export const saveChat = (chat, { attached = false, added = [], removed = [] } = {}) =>
  write((stores) => {
    const { id, draft, turns } = chat;
    const first = turns[0] ?? { question: draft, images: chat.attached };
    const title = first.question.trim().slice(0, 100) || first.images?.[0]?.name;
    if (title) stores.chats.put({ id, draft, title, updated: Date.now() }, [id]);
    else stores.chats.delete([id]);
    if (attached) stores.attached.put(chat.attached, [id]);
    for (const turn of added) {
      stores.questions.put({ id: turn.id, question: turn.question, images: turn.images }, [id, turn.id]);
      putReply(stores, chat, turn, turn.reply);
    }
    for (const turn of removed) for (const store of [stores.questions, stores.replies]) store.delete([id, turn.id]);
  });

// A reload may still drop the last write, so until it ends a reply is also in the tab's storage, which never waits.
const inFlight = stored("sessionStorage", "replies", []);
const writing = new Set();

export async function saveReply(chat, turn, reply) {
  const entry = [{ id: chat.id }, { id: turn.id }, reply];
  inFlight.write([...writing.add(entry)]);
  try {
    await write((stores) => putReply(stores, ...entry));
  } finally {
    writing.delete(entry);
    inFlight.write([...writing]);
  }
}

const recovered = Promise.allSettled(inFlight.read().map((entry) => saveReply(...entry)));

export const deleteChat = (id) => write((stores) => STORES.forEach((name) => stores[name].delete(partsOf(id))));

/** Moves here, under `id`, any chat that release 0.1.0 kept in this tab. One that cannot be saved stays, and is returned. */
export async function migrate(id) {
  const old = stored("sessionStorage", "chat", []);
  const turns = old.read().map((turn, index) => ({ images: [], ...turn, id: String(index).padStart(9, "0") }));
  if (!turns.length) return null;
  const chat = { ...newChat(id), turns };
  return saveChat(chat, { added: turns }).then(() => void old.write([]), () => chat);
}
