// Typed questions about a state, answered by /v1/systemone.

import { call } from "./api.js";
import { drawAnswer } from "./bars.js";
import { announce, createProblem, h, iconButton, ignoreSecondClick, onEscape } from "./dom.js";
import { field, flag, flagAll, select } from "./fields.js";
import { count, duration } from "./format.js";
import { watch } from "./monitor.js";
import { createPicker } from "./picker.js";
import { stored } from "./storage.js";
import { explain } from "./wording.js";

export const title = "Decide";

const MOST_OPTIONS = 255;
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

export function create() {
  const element = h("section", { class: "decide", "aria-label": title });
  return { element, shown: () => element.firstChild ?? element.append(createForm(element)) };
}

function createForm(view) {
  // A tab has its own form, and a new tab starts from the one that was edited last.
  const latest = stored("localStorage", "decide", EXAMPLE);
  const [own, picker, cards] = [stored("sessionStorage", "decide", latest.read()), createPicker("decide-model", () => true), new Set()];
  const state = h("textarea", { rows: 3, placeholder: "The text, or JSON, that the questions are about" });
  const thinking = select({ class: "picker", "aria-label": "Thinking" }, THINKING);
  const [list, outcome, problem] = [h("div", { class: "questions" }), h("p", { class: "outcome muted" }), createProblem()];
  const action = h("button", { class: "primary", onclick: ignoreSecondClick }, "Decide");
  const more = h("button", { type: "button", onclick: () => add({ type: "noul", instructions: "", options: "" }).focus() }, "Add a question");
  const inputsOf = (card) => JSON.stringify([thinking.value, state.value, card.read()]);
  const compare = (card) => card.compare(inputsOf(card), picker.element.value);
  let running = null;

  function add(question) {
    const card = createCard(question, () => {
      cards.delete(card);
      card.element.remove();
      more.focus();
      oninput();
    });
    cards.add(card);
    list.append(card.element);
    return card;
  }

  function oninput() {
    const form = { state: state.value, questions: [...cards].map((card) => card.read()) };
    const kept = [own, latest].map((each) => each.write(form)).includes(true);
    problem.say(!kept && "This form could not be saved, and a reload would lose it. It is too large, or the browser's storage is off.");
    cards.forEach(compare);
  }

  function drawProgress() {
    action.textContent = running ? "Stop" : "Decide";
    outcome.classList.toggle("pulse", Boolean(running));
    if (running) outcome.textContent = picker.isLoaded(running.model) ? "Deciding…" : "Loading the model…";
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (running) return;
    const asked = [...cards].map((card) => ({ card, question: card.read(), inputs: inputsOf(card) }));
    problem.say(!asked.length && "Add a question first.");
    const faults = [[state, !state.value.trim() && "Enter the text that the questions are about."], ...asked.flatMap(({ card }) => card.faults())];
    if (flagAll(faults) || !asked.length) return;
    const [controller, model] = [new AbortController(), picker.element.value || undefined];
    const questions = jsonObject(asked.map(({ question }, index) => [index + 1, questionJson(question)]));
    const body = jsonObject([...jsonEntries({ model, thinking: thinking.value || undefined }), ["state", stateJson(state.value)], ["questions", questions]]);
    running = { model, stop: () => controller.abort() };
    drawProgress();
    try {
      const { answers, usage, latency_ms, model: answerer } = await call("v1/systemone", body, { signal: controller.signal });
      asked.forEach(({ card, question, inputs }, index) => {
        const order = question.type === "choice" ? optionsOf(question).map(([name]) => name) : undefined;
        card.show(drawAnswer(answers[index + 1], order), { inputs, model: model ?? answerer });
        compare(card);
      });
      const thought = usage.output_tokens ? `, ${count(usage.output_tokens)} of thinking` : "";
      outcome.textContent = `${count(usage.input_tokens)} tokens read${thought}, in ${duration(latency_ms / 1000)}`;
      announce("Decided");
    } catch (error) {
      outcome.textContent = controller.signal.aborted ? "Stopped" : "";
      if (!controller.signal.aborted) complain(error, asked);
    }
    running = null;
    drawProgress();
  }

  /** Beside the field that the error names, if it names one. */
  function complain(error, asked) {
    const [named, number] = /questions?[. ]'?(\d+)'?\S*/.exec(error.message) ?? [];
    if (error.code === "max_tokens_exceeded" || error.status === 413) return flagAll([[state, explain(error, "This text, with its question,")]]);
    if (/^state\b/.test(error.message)) return flagAll([[state, explain(error)]]);
    const card = asked[number - 1]?.card;
    if (cards.has(card)) flagAll([[card.instructions, explain({ ...error, message: error.message.replace(named, "this question") })]]);
    else problem.say(explain(error));
  }

  // Only a click stops a run: Enter in a field also clicks this button, and means "decide".
  action.addEventListener("click", (event) => {
    if (!running || event.defaultPrevented) return;
    event.preventDefault();
    if (event.detail || document.activeElement === action) running.stop();
  });
  onEscape(view, () => running?.stop());
  watch(drawProgress);
  state.value = own.read().state;
  own.read().questions.forEach(add);
  const buttons = h("div", { class: "bar" }, more, outcome, h("div", { class: "bar" }, picker.element, thinking), action);
  const controls = h("div", { class: "controls" }, problem.element, buttons);
  return h("form", { onsubmit, oninput }, h("div", { class: "card state" }, field("State", state)), list, controls);
}

function createCard(question, remove) {
  const type = select({ onchange: fit }, TYPES, question.type);
  const instructions = h("input", { value: question.instructions });
  const [options, hint] = [h("textarea", { rows: 3 }, question.options), document.createTextNode("")];
  const [optionsField, answer] = [field(hint, options), h("div", {}, h("p", { class: "muted" }, "No answer yet"))];
  const outdated = h("p", { class: "outdated", hidden: true }, "Out of date: this answers what was asked before your change.");
  const head = h("div", { class: "head" }, field("Question", instructions), field("Type", type), iconButton("close", "Remove the question", remove));
  const read = () => ({ type: type.value, instructions: instructions.value, options: options.value });
  let answered = null; // the inputs and the model that the answer is for

  function fit() {
    hint.data = HINTS[type.value] ?? "";
    optionsField.hidden = !hint.data;
    flag(options);
  }

  fit();
  return {
    element: h("div", { class: "card asked" }, h("div", { class: "inputs" }, head, optionsField), h("div", { class: "result" }, outdated, answer)),
    instructions,
    read,
    focus: () => instructions.focus(),
    faults: () => [[instructions, !instructions.value.trim() && "Enter a question, or remove this one."], [options, faultOfOptions(read())]],
    compare: (inputs, model) => (outdated.hidden = !answered || (answered.inputs === inputs && [answered.model, ""].includes(model))),
    show(parts, given) {
      answer.replaceChildren(...parts);
      answered = given;
    },
  };
}

const linesOf = (text) => text.split("\n").map((line) => line.trim()).filter(Boolean);

/** A choice's names and descriptions. */
const optionsOf = ({ options }) => linesOf(options).map((line) => line.split(/: +(.*)/, 2)).map(([name, about]) => [name.trim(), about ?? null]);

function faultOfOptions(question) {
  if (question.type === "noul") return null;
  const [names, noun] = question.type === "choice" ? [optionsOf(question).map(([name]) => name), "options"] : [linesOf(question.options), "levels"];
  if (names.length < 2 || names.length > MOST_OPTIONS) return `Enter from 2 to ${MOST_OPTIONS} ${noun}, one a line.`;
  if (names.includes("")) return "An option has no name before its colon.";
  const twice = question.type === "choice" && names.find((name, index) => names.indexOf(name) < index);
  return twice && `Two options are named “${twice}”.`;
}

// The request is written as text. A JavaScript object would put keys that are numbers first, and round long numbers.

const jsonEntries = (object) => Object.entries(object).filter(([, value]) => value !== undefined).map(([key, value]) => [key, JSON.stringify(value)]);

const jsonObject = (entries) => `{${entries.map(([key, json]) => `${JSON.stringify(String(key))}:${json}`).join()}}`;

function questionJson(question) {
  const { type, instructions, options } = question;
  const named = type === "choice" ? [["criteria", jsonObject(optionsOf(question).map(([name, about]) => [name, JSON.stringify(about)]))]] : [];
  return jsonObject([...jsonEntries({ type, instructions, criteria: type === "score" ? linesOf(options) : undefined }), ...named]);
}

function stateJson(text) {
  try {
    if (/^\s*[[{]/.test(text) && JSON.parse(text)) return text;
  } catch {
    // It only begins as JSON does.
  }
  return JSON.stringify(text);
}
