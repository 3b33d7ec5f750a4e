// The third view: the KV cache's slots in memory order, and each row's table.

import { abridged, counted, make, note, number, range } from "./dom.js";
import { DROPPED, FREE, rowName, SHARED_ROW } from "./trace.js";

const MAX_WORDS = 80; // slots. A larger cache has no room for their tokens
const MAX_CELLS = 640; // in a larger cache, a cell stands for several slots
const MAX_TABLES = 16;
const NO_SLOTS = {
  none: "This run has no cache: every pass feeds the whole text again.",
  state: "This model keeps a state for each row, and no keys.",
};

const targetPass = (run, latest) => run.passes.findLast((pass) => pass.number <= latest && pass.model === "target");

// Where in memory a token lies, if it has a slot.
export function placeOf(run, latest, key) {
  const pass = targetPass(run, latest);
  const index = Number(key.split(":")[1]);
  const table = pass && tablesOf(run, pass).find(({ feed }) => feed?.key(index) === key);
  let rest = index;
  for (const [, start, length] of table?.runs ?? []) {
    if (rest < length) return start === DROPPED ? undefined : start + rest;
    rest -= length;
  }
}

export function drawCache(run, latest) {
  if (NO_SLOTS[run.cache]) return [note(NO_SLOTS[run.cache])];
  const pass = targetPass(run, latest);
  if (!pass) return [note("The target model has run no pass yet.")];
  const used = `${number(pass.cache_tokens)} of ${counted(pass.cache_tokens + pass.cache_free, "slot")} in use`;
  const heading = [
    make("p.heading", null, make("b", null, `After pass ${pass.number}`), ` · ${run.cache} cache · ${used}`),
    pass.preempted && make("p.alarm", null, `✗ Preempted to make room: ${pass.preempted.map(rowName).join(", ")}`),
  ];
  if (!pass.memory_map) {
    return [heading, note("This run kept no map of its memory. To see its slots, run it with map_memory=True.")];
  }
  const tables = tablesOf(run, pass);
  const kinds = pass.memory_map.length;
  return [
    heading,
    pass.number < latest && note("This is the target model's cache. A draft model's is not shown."),
    kinds > 1 && note(`Its ${kinds} kinds of layer keep different slots. This is the first layer's kind.`),
    pass.table_map ? drawTables(run, tables) : note("This run was saved without its tables. Run it again to see them."),
    drawSlots(run, pass, tables),
  ];
}

// Each table, with the place in memory of each of its tokens, and the feed that knows those tokens.
function tablesOf(run, pass) {
  return (pass.table_map ?? []).map((runs, i) => {
    const row = runs[0][0];
    return { row, runs, feed: pass.feeds[i] ?? lastFeed(run, pass, runs), isFed: i < pass.feeds.length };
  });
}

// Of a table that sits this pass out. Prefixes and beams have no number of their own, so their slots must tell.
function lastFeed(run, pass, runs) {
  const row = runs[0][0];
  const isAlone = row !== SHARED_ROW && pass.table_map.filter((table) => table[0][0] === row).length === 1;
  if (!isAlone && !["paged", "static"].includes(run.cache)) return undefined; // other caches move their slots
  const isIt = (feed, i) => feed.row === row && (isAlone || String(feed.pass.table_map[i]) === String(runs));
  const hasIt = (each) => each.number < pass.number && each.model === "target" && each.feeds.some(isIt);
  return run.passes.findLast(hasIt)?.feeds.find(isIt);
}

// By place in memory, for every `step`th slot: the tokens that use it.
function usersOf(tables, step) {
  const users = new Map();
  for (const table of tables) {
    let first = 0;
    for (const [, start, length] of table.runs) {
      for (let place = Math.ceil(start / step) * step; start !== DROPPED && place < start + length; place += step) {
        if (table.feed) users.set(place, [...(users.get(place) ?? []), { ...table, index: first + place - start }]);
      }
      first += length;
    }
  }
  return users;
}

function drawSlots(run, pass, tables) {
  const size = pass.memory_map[0].reduce((sum, [, length]) => sum + length, 0);
  const block = run.block_size ?? 1;
  const step = size <= MAX_CELLS ? 1 : Math.ceil(size / MAX_CELLS / block) * block;
  const hasWords = size <= MAX_WORDS && run.histories && pass.table_map;
  const users = usersOf(tables, step);
  const cells = [];
  let end = 0;
  for (const [owner, length] of pass.memory_map[0]) {
    end += length;
    while (cells.length * step < end) {
      const place = cells.length * step;
      cells.push(drawSlot(run, place, owner, users.get(place) ?? [], hasWords));
    }
  }
  const blockOf = (n) =>
    make(".block", null, make("small", null, `block ${n}`), cells.slice(n * block, (n + 1) * block));
  const meaning = step > 1 ? `A cell is ${step} slots, and shows the first of them` : "A cell is one slot";
  return [
    note(`${meaning}: its row's number, or S if it is shared. A thick line marks what this pass wrote.`),
    make(
      hasWords ? ".slots.words" : ".slots",
      { style: `--across:${Math.min(block, 8)}` },
      run.block_size && step === 1 ? range(0, size / block).map(blockOf) : cells,
    ),
  ];
}

function drawSlot(run, place, owner, users, hasWords) {
  const { feed, index, isFed } = users[0] ?? {};
  const look = owner === FREE ? "free" : owner === SHARED_ROW ? "shared" : `own${owner % 3}`;
  const isRejected = isFed && feed.role(index) === "rejected";
  const attributes = {
    "data-slot": place,
    "data-token": users.map((user) => user.feed.key(user.index)).join(" ") || null,
  };
  return make(
    `i.${look}${isFed && index >= feed.start ? ".written" : ""}${isRejected ? ".rejected" : ""}`,
    attributes,
    make("span.owner", null, owner === FREE ? "" : owner === SHARED_ROW ? "S" : String(owner)),
    hasWords && make("span.word", null, feed ? run.spell(feed.id(index)) : ""),
  );
}

function drawTables(run, tables) {
  const size = run.block_size;
  const entries = ([, start, length]) => {
    if (start === DROPPED) return `(${length} dropped)`;
    if (size) return range(Math.floor(start / size), Math.ceil((start + length) / size));
    return length > 1 ? `${start}–${start + length - 1}` : start;
  };
  const lines = tables.slice(0, MAX_TABLES).map(({ row, runs }) => {
    const all = runs.flatMap(entries);
    const shown = abridged(0, all.length, 4, 8).map((i) => make("span.entry", null, i === null ? "…" : String(all[i])));
    return make(".table", null, make("b.name", null, rowName(row)), shown);
  });
  const more = tables.length > MAX_TABLES ? ` The first ${MAX_TABLES} of ${tables.length} are shown.` : "";
  return [
    note(size ? `The block tables: each row's blocks, in order.${more}` : `Each row's slots, in order.${more}`),
    make(".tables", null, lines),
  ];
}
