// Memory over time, with the plan and without it.

/** The steps as an axis. An output's last step is one past the schedule. */
const stepsAcross = (view) => ({ range: [0, view.steps.length], axis: stepAxis, least: 4 });

/** `choose` is told each step that the reader picks. Returns the section, and ways to pick one. */
function timelineSection(view, choose) {
  const { steps, answer, backwardStep, peakStep } = view;
  const [held, before] = ["held", "before"].map((key) => steps.map((step) => Number(step[key])));
  const highest = Math.max(1, Number(answer.plainPeak), Number(answer.peak));
  // A budget far above both curves would flatten them.
  const budget =
    answer.budget !== null && answer.budget < highest * 1.5 ? Number(answer.budget) : null;
  let chosen = peakStep;

  /** The highest of the steps that share the pixel of `x`, so that no spike is lost. */
  function highestAt(values, x, width) {
    const [first, end] = [x, x + width].map((at) => clamp(Math.floor(at), 0, steps.length - 1));
    let best = first;
    for (let step = first + 1; step < end; step++) if (values[step] > values[best]) best = step;
    return best;
  }

  function fill(chart, values, colourAt) {
    const { pen, left, right, bottom, fromX, toY } = chart;
    const pixel = 1 / devicePixelRatio;
    const colours = Object.fromEntries(
      ["before", "plan", "repeat"].map((it) => [it, chart.colour(it)]),
    );
    for (let x = left; x < right; x += pixel) {
      const step = highestAt(values, fromX(x), fromX(x + pixel) - fromX(x));
      pen.fillStyle = colours[colourAt(step)];
      pen.fillRect(x, toY(values[step]), pixel, Math.max(0, bottom - toY(values[step])));
    }
  }

  function draw(chart) {
    const { left, right, top, bottom, toX, toY } = chart;
    fill(chart, before, () => "before");
    fill(chart, held, (step) => colourOfRun(steps[step]));
    if (backwardStep !== null) {
      const x = toX(backwardStep);
      chart.line([x, 0], [x, bottom], "muted");
      if (x > left + 60) chart.text("forward", Math.min(x, right) - 8, 8, "muted", "right");
      if (x < right - 70) chart.text("backward", Math.max(x, left) + 8, 8, "muted", "left");
    }
    const level = (bytes, ...style) =>
      chart.line([left, toY(bytes)], [right, toY(bytes)], ...style);
    level(Number(answer.floor), "ink", [2, 4], 1.5);
    if (budget !== null) level(budget, "limit", [7, 4], 2);
    const [x, y] = [toX(chosen + 0.5), clamp(toY(held[chosen]) - 14, top, bottom - 14)];
    chart.line([x, y], [x, bottom], "ink", [], 1.5);
    chart.text("▼", x, y, "ink", "center");
  }

  const stepAt = (x) => highestAt(held, x, chart.fromX(1) - chart.fromX(0));

  function find(x) {
    const step = stepAt(x);
    const { op, isRepeat } = steps[step];
    const lines = [
      `Step ${grouped(step)}${isRepeat ? ", a repeat" : ""}`,
      describeOp(op),
      `Holds ${fullSize(steps[step].held)}`,
      `Unplanned, at this stage: ${size(steps[step].before)}`,
    ];
    return { lines, box: [step + 0.5, step + 0.5, ...chart.y.range], style: "line" };
  }

  function select(step) {
    chosen = clamp(step, 0, steps.length - 1);
    const [low, high] = chart.shown.x;
    const shift = Math.min(chosen - low, 0) + Math.max(chosen + 1 - high, 0);
    if (shift) chart.shown.x = [low + shift, high + shift];
    chart.paint();
    choose(chosen);
  }

  /** A view that leaves the chosen step behind chooses its own highest. */
  function zoomed() {
    const [low, high] = chart.shown.x;
    if (chosen + 0.5 < low || chosen + 0.5 > high) select(highestAt(held, low, high - low));
  }

  const chart = new Chart({
    label: "Bytes held at each step. The arrow keys choose a step.",
    height: 320,
    top: 20,
    x: stepsAcross(view),
    y: { range: [0, Math.max(highest, budget) * 1.04], axis: byteAxis, least: 4 },
    draw,
    find,
    zoomed,
    pick: (x) => select(stepAt(x)),
  });
  chart.canvas.tabIndex = 0;
  const onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move || event.altKey || event.metaKey) return;
    event.preventDefault();
    select(chosen + move);
  };
  const lead = `What is held over ${plural(steps.length, "step")}. Click one to see its tensors, or drag to zoom.`;
  const key = legend(
    ["before", "Before"],
    ["plan", "After"],
    view.hasRepeats && ["repeat", "After, while recomputing"],
    budget !== null && ["limit", "Budget", "dashed"],
    ["ink", "Floor: the largest operator", "dotted"],
  );
  const stretch = element(
    "small",
    {},
    "“Before” is the unplanned order. Its steps are not this plan's, so it is stretched: above each step it shows what was held after the same share of the work, and it stands still while the plan recomputes.",
  );
  const node = section("timeline", "Memory over time", lead, key, chart.node, stretch);
  return { node: Object.assign(node, { onkeydown }), canvas: chart.canvas, select, onkeydown };
}
