// The light or dark theme, which follows the system until the reader chooses, and its colours for the canvas.

const KEY = "spanloom.theme";
const SERIES = 10;
const root = document.documentElement;
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const probe = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
const resolved = new Map();

export const series = (index) => `var(--series-${index % SERIES})`;

export function toggleTheme() {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : systemIsDark.matches;
  localStorage.setItem(KEY, (root.dataset.theme = isDark ? "light" : "dark"));
  announce();
}

/** Resolves a CSS colour to the `css` that a canvas takes, and to a `pixel` of its image data. */
export function resolve(colour) {
  if (!resolved.has(colour)) {
    root.style.color = colour;
    const css = (probe.fillStyle = getComputedStyle(root).color);
    root.style.color = "";
    probe.fillRect(0, 0, 1, 1);
    resolved.set(colour, { css, pixel: new Uint32Array(probe.getImageData(0, 0, 1, 1).data.buffer)[0] });
  }
  return resolved.get(colour);
}

function announce() {
  resolved.clear();
  dispatchEvent(new Event("themechange"));
}

root.dataset.theme = localStorage.getItem(KEY) ?? "";
systemIsDark.addEventListener("change", announce);
