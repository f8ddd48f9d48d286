// A chat's turns as the messages of a request.

const LEFT_OUT = "[image left out: this model reads only text]";

/** A message that the server failed on may be the cause, and would then fail every later one too. */
export const isLeftOut = (reply) => Boolean(reply.error) && !reply.content;

function userMessage(turns, withImages) {
  const images = turns.flatMap((turn) => turn.images);
  const text = [...(withImages ? [] : images.map(() => LEFT_OUT)), ...turns.map((turn) => turn.question)].filter(Boolean).join("\n\n");
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: withImages && parts.length ? [...parts, { type: "text", text }] : text };
}

/** The last turn is the one to answer. A question with no answer joins the next, since templates want turns to alternate. */
export function messagesOf(turns, system, withImages) {
  const messages = system ? [{ role: "system", content: system }] : [];
  let unanswered = [];
  for (const turn of turns.slice(0, -1).filter(({ reply }) => !isLeftOut(reply))) {
    unanswered.push(turn);
    if (!turn.reply.content) continue;
    const { content, reasoning } = turn.reply;
    messages.push(userMessage(unanswered, withImages), { role: "assistant", content, reasoning_content: reasoning || undefined });
    unanswered = [];
  }
  return [...messages, userMessage([...unanswered, turns.at(-1)], withImages)];
}
