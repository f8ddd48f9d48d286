// Each turn is a battle between a new pair. The chat goes on from the reply that won, and outlasts a reload.

import { call } from "../api.js";
import { announce, createProblem, h, icon, iconButton } from "../dom.js";
import { field, flagAll } from "../fields.js";
import { stored } from "../storage.js";
import { linkTo } from "./parts.js";

export const title = "Arena";

const VOTES = { a: "A is better", tie: "Tie", b: "B is better" };
const USER = "You";
const NOTES = {
  tie: "You called it a tie. The chat goes on from A.",
  earlier: "Your first vote had already been counted, and stands.",
  expired: "These replies are over a day old, so your vote was not counted.",
};

/** The API's own words are for whoever runs the fleet. */
function forVoters({ code, status, message }) {
  if (code === "too_few_models") return "The arena needs two models, and fewer are running just now. Try again later.";
  if (status === 400 || status === 413) return "The models could not take this chat. Try a shorter message, name or persona, or a new chat.";
  return status === 0 || status === 401 ? message : "A model did not answer. Send your message again.";
}

export function create() {
  // A turn has its `message` and `bot`, then its `battle`, and then its `vote`.
  const saved = stored("sessionStorage", "arena", { name: "", persona: "", draft: "", turns: [] });
  let { turns } = saved.read();
  const transcript = h("div", { class: "transcript" });
  const persona = h("textarea", { rows: 2, placeholder: "A ship's cook who has sailed everywhere and exaggerates." });
  const name = h("input", { placeholder: "Bot" });
  const welcome = h(
    "div",
    { class: "welcome" },
    h("img", { src: "assets/icon.svg", alt: "", width: 56, height: 56 }),
    h("h2", {}, "Two models answer. You pick."),
    h("p", { class: "muted" }, "Their names stay hidden until you have voted. The server stores the chat as you send it."),
    h("div", { class: "card persona" }, field("Character's name", name), field("Persona (optional)", persona)),
  );
  const scroller = h("div", { class: "scroller" }, transcript, welcome);
  const input = h("textarea", { rows: 1, "aria-label": "Message", onkeydown: sendOnEnter });
  const [button, problem] = [h("button", { class: "primary round", "aria-label": "Send" }, icon("send")), createProblem()];
  const composer = h("form", { class: "composer", onsubmit: send }, problem.element, h("div", { class: "bar" }, input, button));

  function sendOnEnter(event) {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
  }

  function save() {
    const kept = saved.write({ name: name.value, persona: persona.value, draft: input.value, turns });
    if (!kept) problem.say("This browser cannot save the chat, so a reload would lose it.");
  }

  /** After any change of the turns. */
  function draw() {
    const last = turns.at(-1);
    transcript.replaceChildren(...turns.map((turn) => turnElement(turn, vote)));
    button.disabled = Boolean(last && !last.vote);
    input.placeholder = !button.disabled ? "Say something" : last.battle ? "Vote to go on" : "The replies are being written…";
    scroller.scrollTop = last ? scroller.scrollHeight : 0;
    if (!button.disabled) input.focus();
  }

  function change(now, complaint) {
    turns = now;
    problem.say(complaint);
    save();
    draw();
  }

  /** The last message got no replies. It goes back into the box, before whatever was typed meanwhile. */
  function takeBack(complaint) {
    input.value = [turns.at(-1).message, input.value].filter(Boolean).join("\n");
    change(turns.slice(0, -1), complaint);
  }

  async function send(event) {
    event.preventDefault();
    const turn = { message: input.value.trim(), bot: name.value.trim() || "Bot" };
    if (!turn.message || button.disabled || flagAll([[name, turn.bot === USER && `Choose a name other than “${USER}”.`]])) return;
    const lines = [...turns, turn].flatMap(({ message, bot, battle, vote }) => [
      { sender: USER, message },
      ...(vote ? [{ sender: bot, message: battle.replies[vote.winner === "b" ? "b" : "a"] }] : []),
    ]);
    input.value = "";
    change([...turns, turn]);
    try {
      turn.battle = await call("arena/battles", { memory: persona.value.trim(), bot_name: turn.bot, user_name: USER, chat_history: lines });
    } catch (error) {
      return turns.includes(turn) && takeBack(forVoters(error));
    }
    if (!turns.includes(turn)) return;
    change(turns);
    announce("Both replies are ready");
  }

  async function vote(turn, winner) {
    for (const each of transcript.querySelectorAll(".votes button")) each.disabled = true;
    const failure = await call(`arena/battles/${turn.battle.battle_id}/vote`, { winner }).then((recorded) => void (turn.vote = recorded), (error) => error);
    // If the answer to an earlier try was lost, the refusal carries what that try recorded.
    if (failure?.code === "already_voted") turn.vote = { ...failure.body, note: failure.body.winner !== winner && "earlier" };
    if (failure?.code === "battle_not_found") turn.vote = { winner, note: "expired" };
    if (!turns.includes(turn)) return;
    change(turns, !turn.vote && "The server did not confirm your vote. Vote again: it will count only once.");
    if (turn.vote?.submissions) announce("Your vote was counted");
  }

  [name.value, persona.value, input.value] = [saved.read().name, saved.read().persona, saved.read().draft];
  if (turns.length && !turns.at(-1).battle) takeBack("The replies were interrupted. Send your message again.");
  const element = h("section", { class: "chat arena", "aria-label": title, oninput: save }, scroller, composer);
  return { element, tools: [iconButton("plus", "New chat", () => change([]))], shown: draw };
}

function turnElement(turn, onVote) {
  const { message, battle, vote } = turn;
  const choice = ([winner, label]) => h("button", { onclick: () => onVote(turn, winner) }, label);
  const notes = [vote?.note, vote?.winner === "tie" && "tie"].filter(Boolean).map((each) => NOTES[each]);
  return h(
    "article",
    { class: "turn" },
    h("p", { class: "question" }, message),
    h("div", { class: "pair" }, ["a", "b"].map((id) => side(id, turn))),
    battle && !vote && h("div", { class: "votes" }, Object.entries(VOTES).map(choice)),
    notes.length > 0 && h("p", { class: "muted verdict" }, notes.join(" ")),
  );
}

/** A reply is shown as plain text, so that markup wins no votes. */
function side(id, { battle, vote }) {
  const [letter, reply] = [id.toUpperCase(), battle?.replies[id]];
  const outcome = { [id]: "won", tie: "tied" }[vote?.winner] ?? "";
  const who = h("span", { class: "contender" }, vote?.submissions && linkTo(vote.submissions[id]));
  const text = battle ? h("p", { class: !reply && "muted" }, reply || "(an empty reply)") : h("p", { class: "muted pulse" }, "Writing…");
  return h("section", { class: `card side ${outcome}`, "aria-label": `Reply ${letter}` }, h("div", { class: "bar" }, h("h3", {}, letter), who), text);
}
