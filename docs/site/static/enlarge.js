// On a phone a chart's words are too small to read. A tap shows it at its own size, and it then scrolls sideways.
document.addEventListener("click", ({ target }) => target.closest(".picture")?.classList.toggle("enlarged"));
