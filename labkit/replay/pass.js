// The second view: one pass, with its input_ids, position_ids and mask.

import { abridged, counted, duration, make, note } from "./dom.js";
import { rowName } from "./trace.js";

const MAX_FEEDS = 8;
const FED = [5, 10]; // of a long feed, the first and the last so many tokens are shown
const KEYS = [10, 21];

export function drawPass(run, pass) {
  if (!pass) return [note("No pass has ended yet.")];
  const time = `${duration(pass.ended - pass.started)}${run.estimated ? ", estimated" : ""}`;
  const heading = (facts) =>
    make("p.heading", null, make("b", null, `Pass ${pass.number}: ${pass.kind}`), ` · ${facts}`);
  if (!pass.feeds.length)
    return [heading(time), note("An encoder has no causal mask: every position sees every other.")];

  const isPacked = pass.layout === "packed";
  const width = pass.feeds.reduce((widest, feed) => Math.max(widest, feed.count), 0);
  const real = pass.feeds.reduce((sum, feed) => sum + feed.count, 0);
  const pads = isPacked ? 0 : width * pass.feeds.length - real;
  const feeds = pass.feeds.slice(0, MAX_FEEDS);
  // A rectangle fills a short row up on the left. Those cells get the indices before the row's own.
  const indices = (feed) => abridged(isPacked ? feed.start : feed.end - width, feed.end, ...FED);
  const more = pass.feeds.length > MAX_FEEDS ? ` The first ${MAX_FEEDS} of ${pass.feeds.length} rows are shown.` : "";
  return [
    heading(`${pass.layout} · ${counted(real + pads, "token")} fed, ${counted(pads, "pad")} · ${time}`),
    note(`Each box has a token, its id, and its position in bold.${more}`),
    make(
      isPacked ? ".fed.packed" : ".fed.rectangle",
      null,
      feeds.map((feed) => drawFeed(run, feed, indices(feed))),
    ),
    run.cache !== "state" && [
      note(maskTitle(pass, isPacked)),
      make(
        ".masks",
        null,
        feeds.map((feed) => drawMask(feed, indices(feed), isPacked)),
      ),
    ],
  ];
}

function maskTitle(pass, isPacked) {
  const digits = !isPacked
    ? "The digits are the attention_mask."
    : pass.feeds.length > 1
      ? "No row sees another row."
      : "";
  const window = pass.window ? ` A layer with a window sees ${pass.window} columns.` : "";
  return `The mask: a line for each fed token, filled where it may see a key. ${digits}${window}`;
}

function drawFeed(run, feed, indices) {
  const boxes = indices.map((index) => {
    if (index === null) return make(".gap", null, "…");
    const isPad = index < feed.start;
    const id = isPad ? feed.pass.pad_id : feed.id(index);
    return make(
      `.box.${isPad ? "pad" : feed.role(index)}`,
      { "data-token": isPad ? null : feed.key(index) },
      make("span.word", null, isPad ? "pad" : run.spell(id)),
      make("span.id", null, run.histories ? String(id) : "–"),
      make("b.position", null, String(isPad ? 0 : feed.position(index))),
    );
  });
  return make(".feed", null, make(".first", null, make("b.name", null, rowName(feed.row)), boxes[0]), boxes.slice(1));
}

function drawMask(feed, indices, isPacked) {
  const columns = abridged(0, feed.columns, ...KEYS);
  const line = (name, attributes, cell) =>
    make(
      name,
      attributes,
      columns.map((column) => (column === null ? make("i.gap", null, "…") : cell(column))),
    );
  // The keys, in the colours of their tokens.
  const keys = line(".line.keys", null, (column) => {
    const index = feed.indexAt(column);
    const attributes = { "data-token": index === null ? null : feed.key(index) };
    return make(
      `i.${index === null ? "pad" : feed.role(index)}`,
      attributes,
      !isPacked && String(+!feed.isHidden(column)),
    );
  });
  const queries = indices
    .filter((index) => index === null || index >= feed.start)
    .map((index) => {
      if (index === null) return make(".line.gap", null, "⋮");
      const attributes = { "data-token": feed.key(index) };
      return line(".line.query", attributes, (column) => make(feed.sees(index, column) ? "i.sees" : "i"));
    });
  return make(".mask", null, make("b.name", null, rowName(feed.row)), keys, queries);
}
