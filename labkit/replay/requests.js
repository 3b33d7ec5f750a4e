// The first view: each row's timeline, and its text as it grows.

import { counted, make, note, range } from "./dom.js";

const ROOMY_ROWS = 6; // more rows get one line each
const TOKENS = { roomy: { prompt: 16, reply: 160 }, tight: { prompt: 8, reply: 14 } }; // the last of each are shown

export class RequestsView {
  constructor(run, clockSeconds) {
    this.run = run;
    this.size = run.rows.length > ROOMY_ROWS ? "tight" : "roomy";
    this.texts = run.rows.map(() => make(".text"));
    this.bars = run.rows.map(() => make(".bar"));
    this.extents = run.rows.map(() => [1, 0]);
    for (const [row, state, start, end] of run.spans) {
      const [first, last] = this.extents[row];
      this.extents[row] = [Math.min(first, start / clockSeconds), Math.max(last, end / clockSeconds)];
      const style = `left:${(100 * start) / clockSeconds}%;width:${(100 * (end - start)) / clockSeconds}%`;
      this.bars[row].append(make(`i.${stateClass(state)}`, { style, title: state }));
    }
    const lines = this.bars.map((bar, row) =>
      make(".request", null, make("b", null, `row ${row}`), bar, this.texts[row]),
    );
    this.node = make(`.requests.${this.size}`, null, lines);
  }

  // What is still to come is pale.
  showTime(share) {
    for (const [row, bar] of this.bars.entries()) {
      const [first, last] = this.extents[row]; // a row that has not begun, or is over, need not be painted again
      const percent = share < first ? 0 : share > last ? 100 : 100 * share;
      bar.style.maskImage = `linear-gradient(to right, #000 ${percent}%, #0003 0)`;
    }
  }

  show(number) {
    for (const [row, node] of this.texts.entries()) {
      const pieces = make("", null, this.textOf(row, number));
      if (pieces.innerHTML !== node.innerHTML) node.replaceChildren(...pieces.childNodes); // layout is the slow part
    }
  }

  textOf(row, number) {
    const feeds = this.run.feedsOf[row];
    const past = feeds.filter((feed) => feed.pass.number <= number);
    const { reply, length, reason } = this.run.rows[row];
    if (!past.length) return [note(this.run.whole && !feeds.length ? `never fed ■ ${reason}` : "no tokens yet")];
    const gained = past.reduce((sum, feed) => sum + feed.gained, 0);
    const isOver = feeds[past.length]?.wasted ?? (this.run.whole || gained >= length);
    const feed = (!isOver && feeds[past.length]) || past.at(-1); // the next one knows the newest token
    const prompt = feed.prompt_length;
    const end = prompt + (isOver ? length : gained);
    const most = TOKENS[this.size];
    const first = end - most.reply > prompt ? end - most.reply : Math.max(prompt - most.prompt, 0);
    const rounds = past.filter((each) => each.pass.model === "target" && each.draft.length);
    const accepted = new Set(rounds.flatMap((round) => range(round.known, round.known + round.accepted)));
    const correctedAt = new Map(rounds.map((round) => [round.known + round.accepted, round]));

    const pieces = first && reply ? [note(`${counted(first, "token")} …`)] : [];
    for (const index of range(first, end)) {
      if (correctedAt.has(index)) pieces.push(...this.rejectedOf(correctedAt.get(index), number));
      const role = index < prompt ? feed.role(index) : accepted.has(index) ? "accepted" : "generated";
      const id = isOver && index >= prompt ? reply?.[index - prompt] : this.run.histories?.[feed.history][index];
      if (this.run.labels[id]?.startsWith("\n")) pieces.push(make(".break"));
      pieces.push(this.token(feed, index, role, id));
      // The reply that wins a beam search need not be this beam's.
      if (reply && id !== this.run.histories[feed.history][index]) delete pieces.at(-1).dataset.token;
    }
    if (!isOver && past.at(-1).pass.model === "draft") pieces.push(...this.draftOf(feed));
    if (!reply) pieces.push(note(`${prompt} + ${counted(end - prompt, "token")}`)); // a simulation has only lengths
    if (isOver) pieces.push(note(reply ? `■ ${reason}` : "■"));
    return pieces;
  }

  // They stay in the text. Only the latest round's are in the other views too.
  rejectedOf(round, number) {
    return range(round.known + round.accepted, round.end).map((index) => {
      const node = this.token(round, index, "rejected", round.id(index));
      node.dataset.pass = round.pass.number;
      if (round.pass.number !== number) delete node.dataset.token;
      return node;
    });
  }

  // What the draft model had guessed before this feed. One that checks a lookup is fed more than that.
  draftOf(feed) {
    const lookedUp = feed.pass.model === "draft" ? Math.max(feed.logits - 1, 0) : 0;
    const indices = range(feed.known, feed.known + feed.draft.length - lookedUp);
    return indices.map((index) => this.token(feed, index, "draft", feed.id(index)));
  }

  token(feed, index, role, id) {
    const data = { "data-token": feed.key(index, role), "data-id": id, "data-row": feed.row, "data-index": index };
    return make(`span.token.${role}`, data, this.run.spell(id));
  }

  // The pass in which a token of the text went through the target model first.
  passThatFed(node) {
    const { row, index, pass } = node.dataset;
    const feeds = this.run.feedsOf[row].filter((feed) => feed.pass.model === "target");
    const isKept = (feed) => feed.start <= index && index < Math.min(feed.end, feed.known + feed.accepted);
    return pass ? this.run.passes[pass] : feeds.find(isKept)?.pass;
  }
}

export const stateClass = (state) => (state.includes("stalled") ? "stalled" : state);
