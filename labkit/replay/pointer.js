// Pointing at a token lights it in every view of its run, and says in words where it is.

import { placeOf } from "./cache.js";
import { rowName } from "./trace.js";

// `keys` name the token: a shared slot has one for each row. Returns the words.
export function light({ run, views, requests, latest }, keys) {
  const select = (selector) => views.flatMap((view) => [...view.querySelectorAll(selector)]);
  const lit = select(keys.map((key) => `[data-token~="${key}"]`).join(","));
  const place = placeOf(run, latest, keys[0]);
  const cell = select("[data-slot]").findLast((node) => node.dataset.slot <= place); // it may stand for several slots
  for (const node of [...lit, cell]) node?.classList.add("lit");

  const [box, text, query, key] = [".box", ".token", ".query", ".keys > i"].map((kind) =>
    lit.find((node) => node.matches(kind)),
  );
  const rowOf = (each) => rowName(run.rowOfHistory.get(Number(each.split(":")[0])));
  const word = run.histories && (box?.querySelector(".word") ?? text ?? cell?.querySelector(".word"))?.textContent;
  const block = run.block_size ? ` in block ${Math.floor(place / run.block_size)}` : "";
  const sharers = lit.includes(cell) ? [...new Set(cell.dataset.token.split(" ").map(rowOf))] : [];
  const fed = !box && text && requests.passThatFed(text);
  const facts = [
    `${rowOf(keys[0])}, token ${keys[0].split(":")[1]}${word ? ` “${word}”` : ""}`,
    box && `fed at position ${box.querySelector(".position").textContent}`,
    key && !query && "a key of this pass",
    cell && `slot ${place}${block}${sharers.length > 1 ? `, shared by ${sharers.join(", ")}` : ""}`,
    fed && fed.number !== latest && `fed in pass ${fed.number}: click it to go there`,
  ];
  return facts.filter(Boolean).join(" · ");
}
