// Pointing at a token lights it in every view of its run, and says in words where it is.

import { rowName } from "./trace.js";

// `views` are the nodes of one run. A shared slot has several keys. Returns the words.
export function light(run, views, keys) {
  const selector = keys.map((key) => `[data-token~="${key}"]`).join(",");
  const lit = views.flatMap((view) => [...view.querySelectorAll(selector)]);
  for (const node of lit) node.classList.add("lit");
  const find = (kind) => lit.find((node) => node.matches(kind));
  const [history, index] = keys[0].split(":").map(Number);
  const row = run.rowOfHistory.get(history);
  const [box, slot, text] = [".box", "[data-slot]", ".token"].map(find);
  const word = (box?.querySelector(".word") ?? text ?? slot?.querySelector(".word"))?.textContent;
  const block = slot?.dataset.block ? ` in block ${slot.dataset.block}` : "";
  const sharers = slot?.dataset.token.split(" ").map((key) => rowName(run.rowOfHistory.get(parseInt(key, 10))));
  return [
    `${rowName(row)}, token ${index}${word && run.histories ? ` “${word}”` : ""}`,
    box && `fed at position ${box.querySelector(".position").textContent}`,
    !find(".query") && find(".keys > i") && "a key of this pass",
    slot && `slot ${slot.dataset.slot}${block}${sharers.length > 1 ? `, shared by ${sharers.join(", ")}` : ""}`,
    !box && text && "click it for the pass that feeds it",
  ]
    .filter(Boolean)
    .join(" · ");
}
