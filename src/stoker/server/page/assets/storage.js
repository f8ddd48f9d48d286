// Values kept in the browser. Storage may be blocked or full, and the page then works without it.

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
    write(value) {
      try {
        window[area].setItem(key, JSON.stringify(value));
      } catch (error) {
        console.warn(`${name} will not outlast this page: ${error.message}`);
      }
    },
  };
}
