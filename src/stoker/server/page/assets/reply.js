// One reply: how it is gathered from the stream, and how it is shown.

import { streamChat } from "./api.js";
import { copyButton, h, iconButton, patch } from "./dom.js";
import { count, duration, rate, shortName } from "./format.js";
import { markdown } from "./markdown.js";

const ENDINGS = { length: "Cut off at the token limit", stopped: "Stopped" };

/** Fills in `reply`, and calls `changed` as it grows. It never throws: a failure is part of the reply. */
export async function gather(reply, body, signal, changed) {
  const began = performance.now() / 1000;
  let [pieces, first, last] = [0, null, null];
  try {
    for await (const { choices, usage, model } of streamChat(body, signal)) {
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
    Object.assign(reply, signal.aborted ? { ending: "stopped" } : { error: error.message });
  }
}

export function createReply(reply, retry) {
  const [summary, thoughts] = [h("summary"), h("div", { class: "markdown" })];
  const reasoning = h("details", { class: "reasoning", ontoggle: drawThoughts }, summary, thoughts);
  const [answer, notes, figures] = [h("div", { class: "markdown answer" }), h("div"), h("div", { class: "figures" })];
  const again = iconButton("retry", "Retry", retry);
  const actions = h("div", { class: "actions" }, copyButton("Copy reply", () => reply.content), again);
  const element = h("article", { class: "reply", "aria-label": "Reply" }, reasoning, answer, notes, h("footer", {}, actions, figures));
  again.classList.add("again");

  // Reasoning can be very long, and is seldom read.
  function drawThoughts() {
    if (reasoning.open) patch(thoughts, markdown(reply.reasoning));
  }

  /** `waiting` says what is going on, until the reply has ended. */
  function draw(waiting = null) {
    const thinking = waiting && !reply.content;
    element.ariaBusy = String(Boolean(waiting));
    reasoning.hidden = !reply.reasoning;
    summary.textContent = thinking ? "Thinking…" : `Thought for ${duration(reply.thoughtSeconds ?? 0)}`;
    summary.classList.toggle("pulse", Boolean(thinking));
    drawThoughts();
    patch(answer, markdown(reply.content));
    const note = reply.error
      ? h("p", { class: "problem", role: "alert" }, reply.error)
      : thinking && !reply.reasoning && h("p", { class: "muted pulse" }, waiting);
    patch(notes, note ? [note] : []);
    actions.hidden = Boolean(waiting);
    const facts = [
      ENDINGS[reply.ending],
      reply.speed && `${rate(reply.speed)} tokens/s`,
      reply.tokens && `${count(reply.tokens)} token${reply.tokens === 1 ? "" : "s"}`,
      reply.tokens && `first in ${duration(reply.wait)}`,
    ];
    const model = reply.model ? [h("span", { class: "model" }, shortName(reply.model))] : [];
    patch(figures, [...facts.filter(Boolean).map((fact) => h("span", {}, fact)), ...model]);
  }
  return { element, draw };
}
