// Typed questions about a state, answered by /v1/systemone.

import { call } from "./api.js";
import { drawAnswer } from "./bars.js";
import { announce, h, iconButton } from "./dom.js";
import { count, duration } from "./format.js";
import { createPicker } from "./picker.js";
import { stored } from "./storage.js";

export const title = "Decide";

const TYPES = { noul: "Yes or no", choice: "Choice", score: "Score" };
const HINTS = { choice: "Options, one a line: a name, or name: description", score: "Levels, one a line, lowest first" };
const THINKING = { "": "Thinking: default", never: "Never think", auto: "Think if unsure", always: "Always think" };
const EXAMPLE = {
  state: "I was charged twice for my order and nobody answers the phone. Please fix this today.",
  questions: [
    { type: "choice", instructions: "Which team should handle this?", options: "billing\nshipping\ntechnical support" },
    { type: "noul", instructions: "Is the customer unhappy?", options: "" },
    { type: "score", instructions: "How urgent is it?", options: "It can wait\nThis week\nToday" },
  ],
};

const field = (label, control) => h("label", { class: "field" }, label, control);

const select = (attributes, labels, chosen) =>
  h("select", attributes, Object.entries(labels).map(([value, label]) => h("option", { value, selected: value === chosen }, label)));

export function create() {
  const element = h("section", { class: "decide", "aria-label": title });
  return { element, shown: () => element.firstChild ?? element.append(createForm()) };
}

function createForm() {
  const [saved, picker, cards] = [stored("sessionStorage", "decide", EXAMPLE), createPicker(() => true), new Set()];
  const state = h("textarea", { rows: 3, placeholder: "The text, or JSON, that the questions are about" }, saved.read().state);
  const thinking = select({ class: "picker", "aria-label": "Thinking" }, THINKING);
  const [list, outcome] = [h("div", { class: "questions" }), h("div", { class: "outcome" })];
  const action = h("button", { class: "primary" }, "Decide");
  const more = h("button", { type: "button", onclick: () => add({ type: "noul", instructions: "", options: "" }).focus() }, "Add a question");
  const save = () => saved.write({ state: state.value, questions: [...cards].map((card) => card.read()) });

  function add(question) {
    const card = createCard(question, () => {
      cards.delete(card);
      card.element.remove();
      more.focus();
      save();
    });
    cards.add(card);
    list.append(card.element);
    return card;
  }

  function oninput(event) {
    save();
    const own = [...cards].find((card) => card.element.contains(event.target));
    for (const card of own ? [own] : cards) card.result.classList.add("stale");
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (action.ariaDisabled) return;
    const asked = [...cards];
    action.ariaDisabled = "true";
    outcome.replaceChildren(h("p", { class: "muted" }, picker.isLoaded() ? "Deciding…" : "Loading the model…"));
    try {
      const questions = Object.fromEntries(asked.map((card, index) => [index + 1, asQuestion(card.read())]));
      const body = { model: picker.element.value || undefined, thinking: thinking.value || undefined };
      const { answers, usage, latency_ms } = await call("v1/systemone", { ...body, state: asContent(state.value), questions });
      asked.forEach((card, index) => card.show(answers[index + 1]));
      const thought = usage.output_tokens ? `, ${count(usage.output_tokens)} of thinking` : "";
      outcome.replaceChildren(h("p", { class: "muted" }, `${count(usage.input_tokens)} tokens read${thought}, in ${duration(latency_ms / 1000)}`));
      announce("Decided");
    } catch (error) {
      outcome.replaceChildren(h("p", { class: "problem", role: "alert" }, error.message));
      outcome.scrollIntoView({ block: "nearest" });
    }
    action.ariaDisabled = null;
  }

  saved.read().questions.forEach(add);
  const controls = h("div", { class: "bar" }, more, h("div", { class: "bar" }, picker.element, thinking, action));
  return h("form", { onsubmit, oninput }, h("div", { class: "card state" }, field("State", state)), list, controls, outcome);
}

function createCard(question, remove) {
  const type = select({ onchange: fit }, TYPES, question.type);
  const instructions = h("input", { value: question.instructions });
  const [options, hint] = [h("textarea", { rows: 3 }, question.options), document.createTextNode("")];
  const [optionsField, result] = [field(hint, options), h("div", { class: "result" }, h("p", { class: "muted" }, "No answer yet"))];
  const head = h("div", { class: "head" }, field("Question", instructions), field("Type", type), iconButton("close", "Remove the question", remove));

  function fit() {
    hint.data = HINTS[type.value] ?? "";
    instructions.required = optionsField.hidden = !hint.data;
    options.required = !optionsField.hidden;
  }

  fit();
  return {
    element: h("div", { class: "card asked" }, h("div", { class: "inputs" }, head, optionsField), result),
    result,
    focus: () => instructions.focus(),
    read: () => ({ type: type.value, instructions: instructions.value, options: options.value }),
    show(answer) {
      result.replaceChildren(...drawAnswer(answer));
      result.classList.remove("stale");
    },
  };
}

function asQuestion({ type, instructions, options }) {
  const lines = options.split("\n").map((line) => line.trim()).filter(Boolean);
  if (type !== "choice") return { type, instructions, criteria: type === "score" ? lines : undefined };
  const pairs = lines.map((line) => line.split(/: +(.*)/, 2)).map(([name, description]) => [name, description ?? null]);
  if (new Map(pairs).size < pairs.length) throw new Error("Two options of a choice have the same name.");
  return { type, instructions, criteria: Object.fromEntries(pairs) };
}

function asContent(text) {
  try {
    return /^\s*[[{]/.test(text) ? JSON.parse(text) : text;
  } catch {
    return text;
  }
}
