// Markdown within a line. HTML stays text, and an image becomes a link, since fetching it could leak the chat.

import { h } from "./dom.js";
import { formula } from "./mathematics.js";

const SAFE_SCHEMES = ["http:", "https:", "mailto:"];
const MAX_DEPTH = 8;

// Spans are bounded, so that a long run of unmatched marks cannot stall the page.
const RULES = [
  [/\\\((.{1,2000}?)\\\)/sy, ([whole, latex]) => formula(whole, latex, false)],
  [/\\\[(?=[^\]]{0,200}[\\^_=+<>][^\]])(.{1,2000}?)\\\]/sy, ([whole, latex]) => formula(whole, latex, true)],
  [/\$\$(?!\$)([^`]{1,2000}?)\$\$(?![\w$])/y, ([whole, latex]) => formula(whole, latex, true)],
  // Prices and shell variables are not formulas: no word touches the outside of a sign, and no space its inside.
  [/(?<![\w$])\$(?!\s)((?:\\.|[^\\$`\n]){1,500})(?<!\s)\$(?![\w$({])/y, ([whole, latex]) => formula(whole, latex, false)],
  [/(?<![\w$])\$ ([a-zA-Z]|[^$`\n]{0,250}[\\^_=][^$`\n]{0,250}) \$(?!\w| \d)/y, ([whole, latex]) => formula(whole, latex, false)],
  [/\\([!-/:-@[-`{-~])/y, ([, mark]) => mark],
  [/(?<!`)(`{1,8})(?!`)(.{0,2000}?[^`])\1(?!`)/sy, ([, , code]) => h("code", {}, code.replace(/^ (.+) $/, "$1"))],
  [
    /!?\[([^[\]]{0,500})\]\(((?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"\n]{0,200}")?\)/y,
    ([whole, text, target], inner) => link(target, text && !text.includes("://") ? inner(text) : text || target) ?? whole,
  ],
  [/<((?:https?:\/\/|mailto:)[^\s<>]{1,2000})>/y, ([whole, target]) => link(target, target) ?? whole],
  [/\bhttps?:\/\/[^\s<>]{0,2000}[^\s<>.,;:!?)\]'"*_]/y, ([target]) => link(target, target) ?? target],
  [/\*\*\*(?=[^\s*])(.{0,1000}?[^\s*])\*\*\*/sy, ([, text], inner) => h("strong", {}, h("em", {}, inner(text)))],
  [/\*\*(?=[^\s*])(.{0,1000}?\S)\*\*(?!\*)/sy, ([, text], inner) => h("strong", {}, inner(text))],
  [/\b__(?=[^\s_])(.{0,1000}?\S)__\b/sy, ([, text], inner) => h("strong", {}, inner(text))],
  [/(?<![\w*])\*(?=[^\s*])((?:[^*]|\*\*[^*]{1,200}\*\*){1,1000})(?<!\s)\*/y, ([, text], inner) => h("em", {}, inner(text))],
  [/\b_(?=[^\s_])(.{0,1000}?[^\s_])_\b/sy, ([, text], inner) => h("em", {}, inner(text))],
  [/~~(?=[^\s~])(.{0,1000}?\S)~~/sy, ([, text], inner) => h("del", {}, inner(text))],
  [/\n/y, () => h("br")],
];

function link(target, children) {
  try {
    const url = new URL(target);
    if (!SAFE_SCHEMES.includes(url.protocol)) return null;
    return h("a", { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" }, children);
  } catch {
    return null;
  }
}

export function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const inner = (part) => inline(part, depth + 1);
  const nodes = [];
  const marks = /[\\`![<*_~$\n]|http/g;
  let done = 0;
  for (let mark; (mark = marks.exec(text)); ) {
    for (const [pattern, make] of RULES) {
      pattern.lastIndex = mark.index;
      const match = pattern.exec(text);
      if (!match) continue;
      nodes.push(text.slice(done, mark.index), make(match, inner));
      done = marks.lastIndex = mark.index + match[0].length;
      break;
    }
  }
  return [...nodes, text.slice(done)].filter((node) => node !== "");
}
