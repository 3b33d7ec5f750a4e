// The element: one clock, its controls, and the three views of each run.

import { drawCache } from "./cache.js";
import { counted, duration, make, note, number } from "./dom.js";
import { drawPass } from "./pass.js";
import { light } from "./pointer.js";
import { RequestsView, stateClass } from "./requests.js";
import { Trace } from "./trace.js";

const SPEEDS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 50];
const SECONDS_A_PASS = 0.7; // on the screen, at first
const LONGEST_SHOW = 25; // seconds
const HELP = "Point at a token. Keys: Space plays, ← → step, ↑ ↓ move through the fed tokens.";
const ROLES = {
  shared: "shared prefix",
  prompt: "prompt",
  generated: "new token",
  draft: "draft",
  accepted: "accepted",
  rejected: "rejected",
};

// One run's views. They are drawn again only when another pass has ended.
class Side {
  constructor(run, clockSeconds) {
    this.run = run;
    this.requests = new RequestsView(run, clockSeconds);
    this.progress = make("span.progress");
    const heading = make("p.heading", null, make("b", null, run.name), " · ", this.progress);
    this.views = [
      make(".view", null, heading, this.requests.node),
      ...[".view.pass", ".view.cache"].map((name) => make(name, { "data-name": run.name })),
    ];
  }

  show(time) {
    const { run } = this;
    const latest = run.passAt(time);
    if (latest === this.latest) return false;
    this.latest = latest;
    const pass = run.passes[latest];
    const isOver = run.whole && latest === run.passes.length - 1;
    const facts = `${counted(latest + 1, "pass", "passes")}, ${number(isOver ? run.tokens : (run.progress[latest] ?? 0))} of ${number(run.tokens)} new tokens`;
    const done = `✓ done in ${duration(run.seconds)}${run.estimated ? ", estimated" : ""}`;
    this.progress.replaceChildren(facts, " ", isOver ? make("b", null, done) : "");
    this.requests.show(latest);
    this.views[1].replaceChildren(make("", null, drawPass(run, pass)));
    this.views[2].replaceChildren(make("", null, drawCache(run, latest)));
    // A view grows, but never shrinks: or the page would jump at every pass.
    const heights = this.views.map((view) => view.offsetHeight);
    for (const [i, view] of this.views.entries()) view.style.minHeight = `${heights[i]}px`;
    return true;
  }
}

class Player {
  constructor({ runs, start }) {
    const traces = runs.map((run) => new Trace(run));
    this.stops = [...new Set(traces.flatMap((run) => run.passes.map((pass) => pass.ended)))].sort((a, b) => a - b);
    this.seconds = this.stops.at(-1);
    this.sides = traces.map((run) => new Side(run, this.seconds));
    this.status = make("p.status", { role: "status" });
    const section = (title, i, ...rest) => {
      const views = this.sides.map((side) => side.views[i]);
      return make("details", { open: "" }, make("summary", null, title), make(".sides", null, views), rest);
    };
    const cache = section("The KV cache", 2);
    cache.open = runs.length === 1 || traces.some((run) => run.passes.some((pass) => pass.memory_map));
    this.node = make(
      runs.length > 1 ? ".player.two" : ".player",
      { tabindex: 0, role: "group", "aria-label": "A replay of the passes" },
      remarks(traces),
      make(".top", null, this.controls(Math.max(...traces.map((run) => run.passes.length))), this.status),
      section("The requests", 0, legend(traces)),
      make(".below", null, section("The pass", 1), cache),
    );
    this.listen();
    this.seek(traces[0].passes[start].ended);
  }

  controls(passes) {
    const button = (label, sign, action) => {
      const node = make("button", { type: "button", "aria-label": label, title: label }, sign);
      node.onclick = action;
      return node;
    };
    const wanted = this.seconds / Math.min(passes * SECONDS_A_PASS, LONGEST_SHOW);
    const option = (speed) =>
      new Option(speed < 1 ? `${1 / speed}× slower` : speed > 1 ? `${speed}× faster` : "real time", speed);
    this.speed = make("select", { "aria-label": "Speed" }, SPEEDS.map(option));
    this.speed.value = SPEEDS.find((speed) => speed >= wanted * 0.7) ?? SPEEDS.at(-1);
    this.scrubber = make("input", { type: "range", "aria-label": "Time", min: 0, max: 1, step: "any" });
    this.scrubber.oninput = () => this.jump(this.scrubber.value * this.seconds);
    this.playButton = make("button.play", { type: "button" }, "Play");
    this.playButton.onclick = () => this.toggle();
    this.clock = make("span.clock");
    const back = button("Previous pass", "‹", () => this.step(-1));
    const forward = button("Next pass", "›", () => this.step(1));
    return make(".controls", null, back, this.playButton, forward, this.scrubber, this.clock, this.speed);
  }

  listen() {
    const keys = {
      " ": () => this.toggle(),
      ArrowLeft: () => this.step(-1),
      ArrowRight: () => this.step(1),
      ArrowUp: () => this.pointAtNeighbour(-1),
      ArrowDown: () => this.pointAtNeighbour(1),
      Home: () => this.jump(this.stops[0]),
      End: () => this.jump(this.seconds),
    };
    this.node.onkeydown = (event) => {
      const hasOwnMeaning =
        event.target === this.speed || (event.key === " " && event.target.matches("button, summary"));
      if (!keys[event.key] || hasOwnMeaning || event.altKey || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      event.stopPropagation();
      keys[event.key]();
    };
    this.node.onpointermove = ({ target, pointerType }) => pointerType === "mouse" && this.point(target);
    this.node.onclick = ({ target, clientX }) => {
      if (!target.closest(".view")) return;
      this.point(target);
      const fed = target.matches(".token") && this.sideOf(target).requests.passThatFed(target);
      const bar = target.closest(".bar")?.getBoundingClientRect();
      if (fed) this.jump(fed.ended);
      if (bar) this.jump(((clientX - bar.left) / bar.width) * this.seconds);
    };
  }

  sideOf(node) {
    return this.sides.find((side) => side.views.some((view) => view.contains(node)));
  }

  point(target) {
    const node = target.closest("[data-token]");
    if (node === this.pointed?.node) return;
    this.pointed = node && { node, side: this.sideOf(node), keys: node.dataset.token.split(" ") };
    this.relight();
  }

  pointAtNeighbour(direction) {
    const boxes = [...this.node.querySelectorAll(".box[data-token]")];
    const now = boxes.findIndex((box) => box.matches(".lit"));
    if (boxes.length) this.point(boxes.at(now < 0 && direction < 0 ? -1 : (now + direction) % boxes.length));
  }

  relight() {
    for (const node of this.node.querySelectorAll(".lit")) node.classList.remove("lit");
    const { side, keys } = this.pointed ?? {};
    const words = side ? light(side, keys) : HELP;
    if (words !== this.status.textContent) this.status.textContent = words;
  }

  seek(time) {
    this.time = Math.min(Math.max(time, 0), this.seconds);
    this.scrubber.value = this.time / this.seconds;
    this.clock.textContent = `${duration(this.time)} of ${duration(this.seconds)}`;
    this.scrubber.ariaValueText = this.clock.textContent;
    for (const side of this.sides) side.requests.showTime(this.time / this.seconds);
    if (this.sides.filter((side) => side.show(this.time)).length) this.relight();
  }

  jump(time) {
    if (this.frame) this.toggle();
    this.seek(time);
  }

  step(direction) {
    const { stops, time } = this;
    this.jump((direction > 0 ? stops.find((stop) => stop > time) : stops.findLast((stop) => stop < time)) ?? time);
  }

  toggle() {
    this.playButton.textContent = this.frame ? "Play" : "Pause";
    if (this.frame) {
      this.frame = cancelAnimationFrame(this.frame);
      return;
    }
    if (this.time === this.seconds) this.seek(0);
    let before;
    const tick = (now) => {
      this.seek(this.time + (Math.min(now - (before ?? now), 250) / 1e3) * this.speed.value); // a hidden tab gets no frames
      before = now;
      if (this.time === this.seconds || !this.node.isConnected) this.toggle();
      else this.frame = requestAnimationFrame(tick);
    };
    this.frame = requestAnimationFrame(tick);
  }
}

function legend(runs) {
  const feeds = runs.flatMap((run) => run.passes.flatMap((pass) => pass.feeds));
  const isInSight = (run, [, state, start, end]) => state !== "waiting" || end - start > run.seconds / 200;
  const states = new Set(
    runs.flatMap((run) => run.spans.filter((span) => isInSight(run, span)).map((span) => span[1])),
  );
  const hasDrafts = feeds.some((feed) => feed.draft.length);
  const occurs = {
    shared: feeds.some((feed) => feed.shared),
    draft: states.has("drafting"),
    accepted: hasDrafts,
    rejected: hasDrafts,
  };
  const roles = Object.keys(ROLES).filter((role) => occurs[role] ?? true);
  return make(
    ".legend",
    null,
    [...states].map((state) => make("span", null, make(`i.${stateClass(state)}`), state)),
    make(
      "span",
      null,
      roles.map((role) => make(`span.sample.${role}`, null, ROLES[role])),
    ),
  );
}

// What holds for both runs is said once.
function remarks(runs) {
  const isCommon = (remark) => runs.every((run) => run.remarks.includes(remark));
  const all = runs.flatMap((run) =>
    run.remarks.map((remark) => (isCommon(remark) ? remark : `${run.name}. ${remark}`)),
  );
  return [...new Set(all)].map(note);
}

// The player lies in a shadow root: the page's styles cannot reach it, and it covers the still picture.
export function define(tag, style) {
  if (customElements.get(tag)) return;
  class Replay extends HTMLElement {
    connectedCallback() {
      if (this.shadowRoot) return;
      const player = new Player(JSON.parse(this.dataset.replay));
      this.dataset.lmSuppressShortcuts = "true"; // or JupyterLab takes the arrow keys
      this.attachShadow({ mode: "open" }).append(make("style", null, style), player.node);
    }
  }
  customElements.define(tag, Replay);
}
