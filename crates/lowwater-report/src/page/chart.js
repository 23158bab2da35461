// A canvas with axes, a tooltip and zoom. What it shows is up to its caller.

const tip = document.getElementById("tip");
const darkness = matchMedia("(prefers-color-scheme: dark)");
/** In pixels, across and up. A hand that drags across also wobbles. */
const LEAST_DRAG = [6, 20];

function showTip(event, lines) {
  tip.hidden = !lines;
  if (!lines) return;
  tip.replaceChildren(...lines.filter(Boolean).map((line) => element("div", {}, line)));
  const { width, height } = tip.getBoundingClientRect();
  const isLow = event.clientY + 18 + height > innerHeight;
  const room = document.documentElement.clientWidth - width - 8;
  tip.style.left = `${Math.max(4, Math.min(event.clientX + 14, room))}px`;
  tip.style.top = `${Math.max(4, event.clientY + (isLow ? -height - 12 : 18))}px`;
}
addEventListener("scroll", () => showTip());
addEventListener("pointerdown", () => showTip(), { capture: true });

/** A finger leaves as it lifts, which is when its tooltip can be read. */
const hideTipUnlessTouched = (event) => event.pointerType === "touch" || showTip();

/** About `count` round values in a range, as multiples of `unit` that are `least` or more apart. */
function ticks([low, high], count, unit, least) {
  const rough = (high - low) / unit / count;
  const decade = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(least, decade * [1, 2, 5, 10].find((times) => times * decade >= rough));
  const first = Math.ceil(low / unit / gap);
  const values = Array.from({ length: count + 1 }, (_, index) => (first + index) * gap);
  return values.filter((value) => value * unit <= high).map((value) => +value.toPrecision(12));
}

// An axis gives pairs of a value and its label.
const stepAxis = (range, count) => ticks(range, count, 1, 1).map((at) => [at + 0.5, grouped(at)]);
const shareAxis = (range, count) => ticks(range, count, 0.01, 0).map((at) => [at / 100, `${at}%`]);

function byteAxis(range, count) {
  const power = unitOf(range[1] / 2);
  const unit = 1024 ** power;
  return ticks(range, count, unit, power ? 0 : 1).map((at) => [at * unit, `${at} ${UNITS[power]}`]);
}

/**
 * `x` and `y` each have a `range`, an `axis` and, if they zoom, the `least` range to show.
 * `draw(chart)` paints. `find(x, y, chart)` gives the `lines` of a tooltip and a `box` to outline.
 * `pick(x)` hears of a click, and `zoomed()` of a new view.
 */
class Chart {
  constructor(options) {
    Object.assign(this, options);
    this.shown = { x: this.x.range, y: this.y.range };
    this.canvas = element("canvas", { role: "img", ariaLabel: this.label });
    this.canvas.style.height = `${this.height}px`;
    this.pen = this.canvas.getContext("2d");
    this.outline = element("div", { hidden: true });
    const whole = () => this.zoom(this.x.range, this.y.range);
    this.reset = element("button", { hidden: true, onclick: whole }, "Zoom out");
    this.node = element("div", { className: "chart" }, this.canvas, this.outline, this.reset);
    this.listen();
    new ResizeObserver(() => this.paint()).observe(this.canvas);
  }

  listen() {
    const { canvas } = this;
    let start = null;
    const at = (event) => [event.offsetX, event.offsetY];
    const dragged = (event) =>
      start && at(event).some((pixel, index) => Math.abs(pixel - start[index]) > LEAST_DRAG[index]);
    canvas.onpointerdown = (event) => {
      start = this.x.least && event.button === 0 ? at(event) : null;
      canvas.setPointerCapture(event.pointerId);
      this.hover(event);
    };
    canvas.onpointermove = (event) => {
      if (!dragged(event)) return this.hover(event);
      showTip();
      this.mark(this.selection(start, at(event)), "drag");
    };
    canvas.onpointerup = (event) => {
      if (dragged(event)) {
        const [x0, x1, y0, y1] = this.selection(start, at(event));
        this.zoom(widened([x0, x1], this.x), widened([y0, y1], this.y));
      } else if (start) this.pick?.(this.fromX(event.offsetX));
      start = null;
    };
    canvas.onpointercancel = canvas.onpointerleave = (event) => {
      start = null;
      if (event.type === "pointercancel") showTip();
      else hideTipUnlessTouched(event);
      this.outline.hidden = tip.hidden;
    };
    canvas.addEventListener("repaint", () => this.paint());
  }

  /** The box between two corners. A flat drag leaves the other axis as it is. */
  selection(from, to) {
    const span = (index, scale, [low, high]) => {
      if (Math.abs(from[index] - to[index]) <= LEAST_DRAG[index]) return [low, high];
      const ends = [from, to].map((corner) => clamp(scale(corner[index]), low, high));
      return ends.sort((a, b) => a - b);
    };
    const ys = this.y.least ? span(1, this.fromY, this.shown.y) : this.shown.y;
    return [...span(0, this.fromX, this.shown.x), ...ys];
  }

  zoom(x, y) {
    this.shown = { x, y };
    this.reset.hidden = x === this.x.range && y === this.y.range;
    this.outline.hidden = true;
    this.paint();
    this.zoomed?.();
  }

  /** Zooms to a box with room around it, outlines it, and scrolls to the chart. */
  reveal([x0, x1, y0, y1]) {
    const around = (low, high, axis) => widened([2 * low - high, 2 * high - low], axis);
    this.zoom(around(x0, x1, this.x), around(y0, y1, this.y));
    this.mark([x0, x1, y0, y1]);
    this.node.scrollIntoView({ block: "nearest" });
  }

  hover(event) {
    const { offsetX: x, offsetY: y } = event;
    const isInside = x >= this.left && x <= this.right && y <= this.bottom + 8;
    const found = isInside ? this.find(this.fromX(x), this.fromY(y), this) : null;
    showTip(event, found?.lines);
    this.outline.hidden = true;
    if (found) this.mark(found.box, found.style);
  }

  mark([x0, x1, y0, y1], style = "") {
    const [left, right] = [x0, x1].map((x) => clamp(this.toX(x), this.left, this.right));
    const [top, bottom] = [y1, y0].map((y) => clamp(this.toY(y), this.top, this.bottom));
    const sides = { left, top, width: right - left, height: bottom - top };
    for (const [side, pixels] of Object.entries(sides)) this.outline.style[side] = `${pixels}px`;
    Object.assign(this.outline, { className: `outline ${style}`, hidden: false });
  }

  paint() {
    const { canvas, pen, height } = this;
    const width = canvas.clientWidth;
    if (!width) return;
    canvas.width = Math.round(width * devicePixelRatio);
    canvas.height = Math.round(height * devicePixelRatio);
    pen.scale(canvas.width / width, canvas.height / height);
    const style = getComputedStyle(canvas);
    this.colour = (name) => style.getPropertyValue(`--${name}`);
    pen.font = `12px ${style.fontFamily}`;
    pen.textBaseline = "middle";

    const [[x0, x1], [y0, y1]] = [this.shown.x, this.shown.y];
    const yTicks = this.y.axis(this.shown.y, Math.round(height / 45));
    const widest = Math.max(56, ...yTicks.map(([, text]) => pen.measureText(text).width));
    const [left, right, top, bottom] = [
      Math.ceil(widest) + 8,
      width - 2,
      this.top ?? 8,
      height - 24,
    ];
    Object.assign(this, { left, right, top, bottom });
    this.toX = (x) => left + ((x - x0) / (x1 - x0)) * (right - left);
    this.toY = (y) => bottom - ((y - y0) / (y1 - y0)) * (bottom - top);
    this.fromX = (x) => x0 + ((x - left) / (right - left)) * (x1 - x0);
    this.fromY = (y) => y0 + ((bottom - y) / (bottom - top)) * (y1 - y0);

    for (const [y, text] of yTicks) {
      if (!this.y.isLanes) this.line([left, this.toY(y)], [right, this.toY(y)], "rule");
      this.text(text, left - 8, this.toY(y), "muted", "right");
    }
    this.line([left, bottom], [right, bottom], "other");
    let taken = -Infinity;
    for (const [x, text] of this.x.axis(this.shown.x, Math.ceil(width / 110))) {
      const half = pen.measureText(text).width / 2;
      const at = Math.min(this.toX(x), width - half);
      if (x > x1 || at - half < taken) continue;
      this.text(text, at, bottom + 14, "muted", "center");
      taken = at + half + 8;
    }
    pen.save();
    pen.beginPath();
    pen.rect(left, 0, width - left, bottom + 6);
    pen.clip();
    this.draw(this);
    pen.restore();
  }

  line(from, to, colour, dashes = [], lineWidth = 1) {
    const { pen } = this;
    Object.assign(pen, { strokeStyle: this.colour(colour), lineWidth }).setLineDash(dashes);
    pen.beginPath();
    pen.moveTo(...from);
    pen.lineTo(...to);
    pen.stroke();
    pen.setLineDash([]);
  }

  text(text, x, y, colour, textAlign) {
    Object.assign(this.pen, { textAlign, fillStyle: this.colour(colour) }).fillText(text, x, y);
  }
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** No narrower than the axis allows, nor than a float can tell apart. */
function widened([low, high], { range, least = 0 }) {
  const span = Math.max(high - low, least, range[1] * 1e-9);
  const start = Math.max(range[0], Math.min(low, range[1] - span));
  return [start, Math.min(start + span, range[1])];
}

darkness.addEventListener("change", () => {
  for (const canvas of document.querySelectorAll("canvas"))
    canvas.dispatchEvent(new Event("repaint"));
});
