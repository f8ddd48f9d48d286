// Polls the server's figures while the page is visible, and keeps the last few minutes for the charts.

import { call } from "./api.js";

const PERIOD_MS = 1000;
export const HISTORY_SECONDS = 300;

const listeners = [];
let history = [];

/** `listener({ stats, history })` is called at each poll, or `listener({ error })`. */
export const watch = (listener) => listeners.push(listener);

export async function poll() {
  const news = document.hidden ? null : await call("v1/stats").then(remember, (error) => ({ error }));
  if (news) for (const listener of listeners) listener(news);
  if (news?.error?.status !== 401) setTimeout(poll, PERIOD_MS);
}

function remember(stats) {
  const total = (field) => stats.models.reduce((sum, model) => sum + model[field], 0);
  const sample = {
    time: stats.time,
    started: stats.started,
    resident: stats.resident_bytes,
    cache: total("cache_used_bytes"),
    prompt: total("prompt_tokens"),
    cached: total("cached_tokens"),
    generated: total("generated_tokens"),
    running: total("running"),
    waiting: total("waiting") + total("awaiting_load"),
  };
  const recent = (each) => each.started === stats.started && each.time > stats.time - HISTORY_SECONDS;
  history = [...history.filter(recent), sample];
  return { stats, history };
}
