// Small helpers for the views.

// A string among the children becomes a text node, so a user's text is never read as HTML.
export function make(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag || "div");
  node.className = classes.join(" ").trim();
  for (const [attribute, value] of Object.entries(attributes ?? {})) {
    if (value != null) node.setAttribute(attribute, value);
  }
  node.append(...children.flat(2).filter((child) => child != null && child !== false));
  return node;
}

export const note = (text) => make("p.note", null, text);

export const range = (start, stop) => Array.from({ length: Math.max(stop - start, 0) }, (_, i) => start + i);

// The first few and the last few of these numbers, with null in the place of the rest.
export function abridged(start, stop, first, last) {
  if (stop - start <= first + last + 1) return range(start, stop);
  return [...range(start, start + first), null, ...range(stop - last, stop)];
}

export const number = (value) => value.toLocaleString("en");

export const counted = (count, noun, plural = `${noun}s`) => `${number(count)} ${count === 1 ? noun : plural}`;

export function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(2)} s`;
  return `${(seconds * 1e3).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
}
