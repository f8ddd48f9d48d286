// One reply: how it is gathered from the stream, and how it is shown.

import { call, stream } from "./api.js";
import { isLeftOut } from "./conversation.js";
import { copyButton, h, iconButton, patch } from "./dom.js";
import { count, duration, rate, shortName } from "./format.js";
import { markdown } from "./markdown.js";

const ENDINGS = { length: "Cut off at the token limit", stopped: "Stopped", interrupted: "Interrupted" };

/** It is saved as it grows, so until it ends, its ending is the one that a closed page leaves it with. */
export const newReply = () => ({ content: "", reasoning: "", ending: "interrupted" });

const worth = ({ ending, error, content }) => (!error && ["stop", "length"].includes(ending) ? 2 : 0) + (content ? 1 : 0);

/** A retry takes the place of a reply only if it got as far. */
export const better = (attempt, earlier) => (worth(attempt) >= worth(earlier) ? attempt : earlier);

/** Fills in `reply`, and calls `changed` as it grows. Resolves to the error, if there is one. */
export async function gather(reply, body, signal, changed) {
  const began = performance.now() / 1000;
  let [pieces, first, last] = [0, null, null];
  try {
    // A message can be sent before the picker has heard what models there are.
    const asked = body.model ?? (await call("v1/models")).data[0]?.id;
    if (!asked) throw new Error("The server has no model yet. Get one under Models.");
    const streamed = { ...body, model: asked, stream: true, stream_options: { include_usage: true } };
    for await (const { choices, usage, model } of stream("v1/chat/completions", streamed, signal, "data: ")) {
      const { delta = {}, finish_reason } = choices[0] ?? {};
      const [now, thought] = [performance.now() / 1000, delta.reasoning_content ?? delta.reasoning];
      if (choices.length) [first, last] = [first ?? now, now];
      if (thought || delta.content) pieces++;
      if (thought) [reply.reasoning, reply.thoughtSeconds] = [reply.reasoning + thought, now - first];
      reply.content += delta.content ?? "";
      // Pieces stand in for tokens until the true count comes, in the last chunk.
      reply.tokens = usage?.completion_tokens ?? pieces;
      reply.speed = reply.tokens > 1 && last - first > 0.05 ? (reply.tokens - 1) / (last - first) : null;
      Object.assign(reply, { model, wait: first - began }, finish_reason && { ending: finish_reason });
      changed();
    }
  } catch (error) {
    if (!signal.aborted) return error;
    reply.ending = "stopped";
  }
}

/** Shows the turn's `attempt` while there is one, and otherwise its `reply`, with any `setback`, which is not saved. */
export function createReply(turn, { retry, edit }) {
  const shown = () => turn.attempt ?? turn.reply;
  const [summary, thoughts] = [h("summary"), h("div", { class: "markdown" })];
  const reasoning = h("details", { class: "reasoning", ontoggle: drawThoughts }, summary, thoughts);
  const [answer, notes, figures] = [h("div", { class: "markdown answer" }), h("div", { class: "notes" }), h("div", { class: "figures" })];
  const [again, back] = [iconButton("retry", "Retry", retry), iconButton("edit", "Edit", edit)];
  const copy = copyButton("Copy reply", () => shown().content);
  const actions = h("div", { class: "actions" }, copy, back, again);
  const element = h("article", { class: "reply", "aria-label": "Reply" }, reasoning, answer, notes, h("footer", {}, actions, figures));
  again.classList.add("again");

  // Reasoning can be very long, and is seldom read.
  function drawThoughts() {
    if (reasoning.open) patch(thoughts, markdown(shown().reasoning));
  }

  /** `waiting` says what is going on, until the reply has ended. */
  function draw(waiting = null) {
    const reply = shown();
    const [thinking, problem] = [waiting && !reply.content, turn.setback ?? reply.error];
    element.ariaBusy = String(Boolean(waiting));
    reasoning.hidden = !reply.reasoning;
    summary.textContent = thinking ? "Thinking…" : `Thought for ${duration(reply.thoughtSeconds ?? 0)}`;
    summary.classList.toggle("pulse", Boolean(thinking));
    drawThoughts();
    patch(answer, markdown(reply.content));
    const lines = [
      problem && h("p", { class: "problem", role: "alert" }, problem),
      thinking && !reply.reasoning && h("p", { class: "muted pulse" }, waiting),
      isLeftOut(reply) && h("p", { class: "muted aside" }, "This message was not answered, and is not sent with later ones."),
      reply.withoutImages && !isLeftOut(reply) && h("p", { class: "muted aside" }, "This model reads only text, so it did not see the images above."),
    ];
    patch(notes, lines.filter(Boolean));
    [actions.hidden, copy.hidden, back.hidden] = [Boolean(waiting), !reply.content, Boolean(reply.content)];
    const facts = [
      !waiting && !reply.error && ENDINGS[reply.ending],
      reply.speed && `${rate(reply.speed)} tokens/s`,
      reply.tokens && `${count(reply.tokens)} token${reply.tokens === 1 ? "" : "s"}`,
      reply.tokens && `first in ${duration(reply.wait)}`,
    ];
    const model = reply.model ? [h("span", { class: "model" }, shortName(reply.model))] : [];
    patch(figures, [...facts.filter(Boolean).map((fact) => h("span", {}, fact)), ...model]);
  }
  return { element, draw };
}
