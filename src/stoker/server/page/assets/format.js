export const count = (value) => Math.round(value).toLocaleString("en");

export const rate = (value) => (value >= 100 || value === 0 ? count(value) : value.toFixed(1));

export const percent = (share) => `${Math.round(100 * share)}%`;

export const bytes = (size) => (size >= 2 ** 30 ? `${(size / 2 ** 30).toFixed(1)}\u00a0GiB` : `${count(size / 2 ** 20)}\u00a0MiB`);

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  const minutes = Math.floor(seconds / 60);
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

export const shortName = (model) => model.split("/").findLast(Boolean) ?? model;
