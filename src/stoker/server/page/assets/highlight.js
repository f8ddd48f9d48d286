// Colours for comments, strings, numbers and the keywords that most languages share. It knows no grammar.

import { h } from "./dom.js";

const KEYWORDS =
  "and as async await break case catch class const continue def defer del do done elif else enum except export extends " +
  "false False fi finally fn for from func function if impl import in interface is lambda let match mut new nil None " +
  "not null or package pass private pub public raise return static struct switch then this throw true True try use var " +
  "void while with yield";
const COMMENTS = [
  [/^(py|python3?|sh|bash|zsh|shell|ruby|rb|r|ya?ml|toml|dockerfile)$/i, /(?<!\S)#.*/],
  [/^(c|cpp|c\+\+|cs|csharp|go|java|javascript|jsx?|json|kotlin|php|rust|rs|swift|typescript|tsx?)$/i, /\/\/.*|\/\*[^]*?(?:\*\/|$)/],
  [/^(sql|lua|haskell)$/i, /--.*/],
];
const KINDS = {
  string: /"""[^]*?(?:"""|$)|"(?:\\.|[^"\\\n]){0,500}"|(?<![&<])'(?:\\.|[^'\\\n]){0,500}'/,
  number: /\b\d[\w.]*/,
  keyword: new RegExp(`(?<![.-])\\b(?:${KEYWORDS.replaceAll(" ", "|")})\\b`),
};
const LANGUAGES = COMMENTS.map(([names, comment]) => {
  const groups = Object.entries({ comment, ...KINDS }).map(([kind, { source }]) => `(?<${kind}>${source})`);
  return [names, new RegExp(groups.join("|"), "g")];
});

export function highlight(text, language) {
  const [, pattern] = LANGUAGES.find(([names]) => names.test(language)) ?? [];
  if (!pattern) return [text];
  const nodes = [];
  let done = 0;
  for (const { 0: token, index, groups } of text.matchAll(pattern)) {
    nodes.push(text.slice(done, index), h("span", { class: Object.keys(groups).find((kind) => groups[kind]) }, token));
    done = index + token.length;
  }
  return [...nodes, text.slice(done)];
}
