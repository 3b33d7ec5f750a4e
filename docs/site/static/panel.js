// A lesson's panel without a kernel: its controls choose among the states that recorder.py kept.
// A state has, for each control, a place among its labels and a size: its number of labels, or 0 if it is disabled.

class Panel extends HTMLElement {
  connectedCallback() {
    if (this.states) return;
    Object.assign(this, JSON.parse(this.dataset.panel));
    this.runs = this.states.filter((state) => state.has_run);
    this.inputs = this.controls.map((control, i) => this.inputFor(control, i));
    const labels = this.controls.map(({ name }, i) => this.make("label", {}, `${name} `, this.inputs[i]));
    this.readouts = labels.map((label) =>
      label.appendChild(this.make("span", { className: "readout", ariaHidden: true })),
    );
    const run = this.make("button", { type: "button", disabled: !this.runs.length, onclick: () => this.run() }, "Run");
    this.remark = this.make("p", { className: "remark", role: "status" });
    this.message = this.make("pre", { className: "message" });
    this.image = this.querySelector("img") ?? this.firstChild.appendChild(this.make("img"));
    const row = this.make("div", { className: "controls" }, ...labels, this.has_button ? run : "");
    this.prepend(row, this.remark, this.message);
    this.show(this.states[0]);
  }

  make(tag, properties = {}, ...children) {
    const node = Object.assign(document.createElement(tag), properties);
    node.append(...children);
    return node;
  }

  inputFor({ kind, labels, waits }, i) {
    if (kind === "text") return this.make("input", { value: labels[0], size: Math.min(labels[0].length + 2, 48) });
    const oninput = () => {
      this.readOut(i);
      if (waits) this.explain();
      else this.follow(i);
    };
    if (kind === "checkbox") return this.make("input", { type: "checkbox", oninput });
    if (kind === "slider") return this.make("input", { type: "range", oninput });
    return this.make("select", { oninput }, ...labels.map((label, place) => new Option(label, place)));
  }

  place(i) {
    const input = this.inputs[i];
    return input.type === "text" ? 0 : Number(input.type === "checkbox" ? input.checked : input.value);
  }

  // Earlier controls count for more, so that a run is kept rather than its pass.
  nearest(states, wanted, counts) {
    const misses = (state) => wanted.map((place, i) => (counts(i) ? Math.abs(state.places[i] - place) : 0));
    const distance = (state) => misses(state).reduce((sum, miss, i) => sum + (miss && (1 + miss / 1e3) / 2 ** i), 0);
    const best = states.reduce((one, other) => (distance(other) < distance(one) ? other : one));
    const isExact = misses(best).every((miss, i) => !miss || wanted[i] >= best.sizes[i]);
    this.show(
      best,
      isExact ? "" : "That setting was not recorded, so the controls have moved to the nearest that was.",
    );
  }

  follow(changed) {
    const wanted = this.state.places.with(changed, this.place(changed));
    const fits = (state) => state.places[changed] === wanted[changed] && state.has_run === this.state.has_run;
    const states = this.states.filter(fits);
    const pending = this.inputs.map((_, i) => this.place(i)); // what was chosen for the next Run
    // A mistake opens on its first wrong pass, which was recorded first.
    const counts = (i) => !(this.controls[i].follows && changed < i);
    if (states.length) this.nearest(states, wanted, counts);
    else this.show(this.state, `“${this.controls[changed].labels[wanted[changed]]}” was not recorded.`);
    for (const [i, { waits }] of this.controls.entries()) if (waits) this.put(i, pending[i]);
  }

  put(i, place) {
    const input = this.inputs[i];
    if (input.type === "checkbox") input.checked = place > 0;
    else if (input.type !== "text") input.value = place;
    this.readOut(i);
  }

  readOut(i) {
    const { kind, labels } = this.controls[i];
    if (kind === "slider") this.readouts[i].textContent = this.inputs[i].ariaValueText = labels[this.place(i)];
  }

  run() {
    const wanted = this.inputs.map((_, i) => this.place(i));
    this.nearest(this.runs, wanted, () => true);
  }

  show(state, missing = "") {
    this.state = state;
    for (const [i, input] of this.inputs.entries()) {
      const { waits, labels } = this.controls[i];
      input.disabled = input.type === "text" || (waits ? !this.runs.length : !state.sizes[i]);
      if (input.type === "range") input.max = (state.sizes[i] || labels.length) - 1;
      this.put(i, state.places[i]);
    }
    this.message.textContent = state.message;
    this.image.hidden = !state.picture;
    if (state.picture) {
      const { file, ...properties } = state.picture;
      Object.assign(this.image, properties, { src: `../pictures/${file}` });
    }
    this.explain(missing);
  }

  explain(missing = "") {
    const link = this.make("a", { href: this.notebook, download: "" }, "the notebook");
    this.remark.classList.toggle("missing", Boolean(missing));
    this.remark.replaceChildren(missing ? `${missing} It needs ` : this.usualRemark(), link, ".");
  }

  usualRemark() {
    if (this.has_button && !this.runs.length) return "This panel needs a model, so Run works only in ";
    if (this.has_button) return "Run shows a recorded run. A new run needs a model, in ";
    if (this.controls.some(({ kind }) => kind === "text")) return "Recorded results. Your own text needs a model, in ";
    return "Recorded results, from ";
  }
}

customElements.define("labkit-panel", Panel);
