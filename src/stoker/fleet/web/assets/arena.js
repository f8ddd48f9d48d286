// Each turn is a battle between a new pair. The chat goes on from the reply that won.

import { call } from "../api.js";
import { announce, h, icon, iconButton } from "../dom.js";
import { linkTo } from "./parts.js";

export const title = "Arena";

const VOTES = { a: "A is better", tie: "Tie", b: "B is better" };
const USER = "You";

export function create() {
  let history = [];
  const transcript = h("div", { class: "transcript" });
  const persona = h("textarea", { rows: 2, placeholder: "A ship's cook who has sailed everywhere and exaggerates." });
  const name = h("input", { placeholder: "Bot" });
  const welcome = h(
    "div",
    { class: "welcome" },
    h("img", { src: "assets/icon.svg", alt: "", width: 56, height: 56 }),
    h("h2", {}, "Two models answer. You pick."),
    h("p", { class: "muted" }, "Their names stay hidden until you have voted. The chat is stored with your vote."),
    h("div", { class: "card persona" }, h("label", { class: "field" }, "Character's name", name), h("label", { class: "field" }, "Persona (optional)", persona)),
  );
  const scroller = h("div", { class: "scroller" }, transcript, welcome);
  const input = h("textarea", { rows: 1, "aria-label": "Message", onkeydown: sendOnEnter });
  const button = h("button", { class: "primary round", "aria-label": "Send" }, icon("send"));
  const composer = h("form", { class: "composer bar", onsubmit: send }, input, button);

  function sendOnEnter(event) {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
  }

  function allowSending(allowed) {
    button.disabled = !allowed;
    input.placeholder = allowed ? "Say something" : "Vote to go on";
    if (allowed) input.focus();
  }

  function reset() {
    history = [];
    transcript.replaceChildren();
    allowSending(true);
  }

  async function send(event) {
    event.preventDefault();
    const message = input.value.trim();
    if (!message || button.disabled) return;
    const [bot, lines] = [name.value.trim() || "Bot", [...history, { sender: USER, message }]];
    const sides = { a: side("A"), b: side("B") };
    const [choices, problem] = [h("div", { class: "votes" }), h("div", { role: "alert" })];
    const pair = h("div", { class: "pair" }, sides.a.element, sides.b.element);
    const turn = h("article", { class: "turn" }, h("p", { class: "question" }, message), pair, choices, problem);
    const fail = (error) => problem.replaceChildren(h("p", { class: "problem" }, error.message));

    async function vote(battle, winner) {
      for (const each of choices.children) each.disabled = true;
      try {
        const { submissions } = await call(`arena/battles/${battle.battle_id}/vote`, { winner });
        for (const [id, each] of Object.entries(sides)) each.reveal(submissions[id], id === winner);
        problem.replaceChildren();
        announce("Your vote was counted");
      } catch (error) {
        fail(error);
        // A battle that is over, or has had its vote, will take no other.
        if (![404, 409].includes(error.status)) return choices.childNodes.forEach((each) => (each.disabled = false));
      }
      choices.remove();
      if (!turn.isConnected) return;
      history = [...lines, { sender: bot, message: battle.replies[winner === "b" ? "b" : "a"] }];
      allowSending(true);
    }

    transcript.querySelector(".failed")?.remove();
    transcript.append(turn);
    input.value = "";
    allowSending(false);
    scroller.scrollTop = scroller.scrollHeight;
    try {
      const battle = await call("arena/battles", { memory: persona.value.trim(), bot_name: bot, user_name: USER, chat_history: lines });
      for (const [id, each] of Object.entries(sides)) each.say(battle.replies[id]);
      choices.append(...Object.entries(VOTES).map(([winner, label]) => h("button", { onclick: () => vote(battle, winner) }, label)));
      announce("Both replies are ready");
    } catch (error) {
      if (!turn.isConnected) return;
      // A chat that never began goes back to its form, whose fields may be the cause.
      turn.classList.add("failed");
      pair.remove();
      fail(error);
      input.value ||= message;
      allowSending(true);
    }
    scroller.scrollTop = scroller.scrollHeight;
  }

  const element = h("section", { class: "chat arena", "aria-label": title }, scroller, composer);
  return { element, tools: [iconButton("plus", "New chat", reset)], shown: () => allowSending(!button.disabled) };
}

/** A reply is shown as plain text, so that markup wins no votes. */
function side(letter) {
  const [who, text] = [h("span", { class: "contender" }), h("p", { class: "muted pulse" }, "Writing…")];
  const element = h("section", { class: "card side", "aria-label": `Reply ${letter}` }, h("div", { class: "bar" }, h("h3", {}, letter), who), text);
  return {
    element,
    say(reply) {
      text.className = reply ? "" : "muted";
      text.textContent = reply || "(an empty reply)";
    },
    reveal(id, won) {
      who.append(linkTo(id));
      element.classList.toggle("won", won);
    },
  };
}
