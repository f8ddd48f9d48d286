// Polls the server's figures while the page is visible, and keeps the last few minutes for the charts.

import { call } from "./api.js";
import { onKey } from "./key.js";

const [PERIOD_MS, PATIENCE_SECONDS] = [1000, 15];
const RESCAN_POLLS = 10; // how often the server looks for models that other programs have added
export const HISTORY_SECONDS = 300;

const listeners = [];
let [history, latest, timer, polling, polls] = [[], null, 0, false, 0];

/** `listener({ stats, history })` is called at each poll, or `listener({ error })`. */
export function watch(listener) {
  listeners.push(listener);
  if (latest) listener(latest);
}

export async function poll() {
  if (polling) return;
  clearTimeout(timer);
  polling = true;
  const path = polls++ % RESCAN_POLLS ? "v1/stats?rescan=false" : "v1/stats";
  const news = document.hidden ? null : await call(path, undefined, { seconds: PATIENCE_SECONDS }).then(remember, (error) => ({ error }));
  polling = false;
  if (news) for (const listener of listeners) listener((latest = news));
  if (news?.error?.status !== 401) timer = setTimeout(poll, PERIOD_MS);
}

onKey(poll);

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
    // A request whose image is being read is not yet one of the engine's sequences.
    running: stats.models.reduce((sum, model) => sum + Math.max(model.running, model.requests_in_hand - model.waiting), 0),
    waiting: total("waiting") + total("awaiting_load"),
  };
  const recent = (each) => each.started === stats.started && each.time > stats.time - HISTORY_SECONDS;
  history = [...history.filter(recent), sample];
  return { stats, history };
}
