// What a trace says. These follow Feed and Pass in labkit/textbook, and a browser test holds them to the tensors.

export const SHARED_ROW = -1;
export const FREE = -2;
export const DROPPED = -1;

export const rowName = (row) => (row === SHARED_ROW ? "prefix" : `row ${row}`);

const within = (column, [start, stop]) => start <= column && column < stop;

class Feed {
  constructor(run, pass, values) {
    for (const [i, field] of run.feed_fields.entries()) this[field] = values[i];
    Object.assign(this, { run, pass });
    this.end = this.start + this.count;
    this.padCount = this.pads[1] - this.pads[0];
    this.columns = this.end + this.padCount;
  }

  // A simulation has no ids.
  id(index) {
    if (!this.run.histories) return undefined;
    return index < this.known ? this.run.histories[this.history][index] : this.draft[index - this.known];
  }

  role(index) {
    if (this.wasted && index >= this.start) return "wasted";
    if (index < this.shared) return "shared";
    if (index < this.prompt_length) return "prompt";
    if (index < this.known) return "generated";
    if (this.pass.model !== "target") return "draft";
    return index < this.known + this.accepted ? "accepted" : "rejected";
  }

  // Names a token in all three views. A guess that is not kept shares its index with the token that is.
  key(index, role = this.role(index)) {
    return `${this.history}:${index}${role === "rejected" || role === "draft" ? `:${role}` : ""}`;
  }

  position(index) {
    return this.positions ? this.positions[index - this.start] : index;
  }

  // The token in a key column, or null for a pad.
  indexAt(column) {
    if (within(column, this.pads)) return null;
    return column < this.pads[0] ? column : column - this.padCount;
  }

  isHidden(column) {
    return within(column, this.hidden);
  }

  // The fed tokens are the last columns.
  sees(index, column) {
    const query = index + this.padCount;
    const { window, sinks = 0 } = this.pass;
    const sinkColumns = sinks && this.pads[0] === 0 ? sinks + this.padCount : sinks;
    const isInWindow = !window || column > query - window || column < sinkColumns;
    return column <= query && isInWindow && !this.isHidden(column);
  }
}

export class Trace {
  constructor(data) {
    Object.assign(this, data);
    this.feedsOf = this.rows.map(() => []); // each row's first feed in each of its passes
    this.rowOfHistory = new Map();
    for (const [number, pass] of this.passes.entries()) {
      pass.number = number;
      pass.feeds = pass.feeds.map((values) => new Feed(this, pass, values));
      for (const feed of pass.feeds) this.rowOfHistory.set(feed.history, feed.row);
      const byRow = new Map(pass.feeds.toReversed().map((feed) => [feed.row, feed]));
      for (const feed of byRow.values()) this.feedsOf[feed.row]?.push(feed);
    }
    this.seconds = this.passes.at(-1).ended;
  }

  // The number of the last pass that has ended, or -1.
  passAt(time) {
    return this.passes.findLastIndex((pass) => pass.ended <= time);
  }

  // A token as it fits a box, with its spaces and line breaks made visible.
  spell(id) {
    if (id === undefined) return "•";
    return (this.labels[id] ?? String(id)).replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");
  }
}
