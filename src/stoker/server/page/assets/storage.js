// Small values kept in the browser. Storage may be blocked or full, and the page then works without it.

const VERSION = 1;

export function stored(area, name, fallback) {
  const key = `stoker.${VERSION}.${name}`;
  return {
    read() {
      try {
        return JSON.parse(window[area].getItem(key)) ?? fallback;
      } catch {
        return fallback;
      }
    },
    /** Returns whether it was kept. */
    write(value) {
      try {
        window[area].setItem(key, JSON.stringify(value));
        return true;
      } catch {
        return false;
      }
    },
  };
}
