// Added cost against budget, with this plan among the choices.

/** `answers` has one entry for each rank. A job needs and adds as much as its largest. */
function curveSection(curve, answers) {
  const points = curve.map((point) => ({ ...point, budget: exact(point.budget) }));
  const title = "What each budget costs";
  const last = points.at(-1);
  const partial =
    last.cost > 0 && answers.every((answer) => last.budget < answer.plainPeak)
      ? ` It ends at ${last.label}, below the unplanned peak, because it keeps this plan's slices. A larger budget may get other slices or none, and cost less.`
      : "";
  if (points.length === 1) {
    const [{ label, cost }] = points;
    return section(
      "curve",
      title,
      `The sweep has only one budget: ${label}, for ${percent(cost)} more cost.${partial}`,
    );
  }
  const largest = (key) =>
    answers.reduce((most, answer) => (answer[key] > most ? answer[key] : most), 0);
  const here = { budget: largest("bounded"), cost: largest("cost"), flops: largest("flops") };
  const all = [...points, here];
  const budgets = all.map((point) => Number(point.budget));
  const [low, high] = [Math.min(...budgets), Math.max(...budgets)];
  const margin = Math.max((high - low) * 0.04, high * 0.005, 1);
  const place = (chart, point) => [chart.toX(Number(point.budget)), chart.toY(point.cost)];

  function draw(chart) {
    const { pen } = chart;
    const places = points.map((point) => place(chart, point));
    places.slice(1).forEach((to, index) => chart.line(places[index], to, "plan", [], 2));
    pen.fillStyle = chart.colour("plan");
    for (const at of places) {
      pen.beginPath();
      pen.arc(...at, 4, 0, 2 * Math.PI);
      pen.fill();
    }
    const [x, y] = place(chart, here);
    const corners = [
      [x - 8, y],
      [x, y - 8],
      [x + 8, y],
      [x, y + 8],
    ];
    corners.forEach((corner, index) => chart.line(corners.at(index - 1), corner, "limit", [], 2.5));
    const isRight = x > chart.right - 90;
    chart.text("this plan", x + (isRight ? 6 : 8), y - 18, "limit", isRight ? "right" : "left");
  }

  function find(x, y, chart) {
    const distance = (point) => {
      const [across, up] = place(chart, point);
      return Math.hypot(across - chart.toX(x), up - chart.toY(y));
    };
    const point = all.reduce((best, other) => (distance(other) < distance(best) ? other : best));
    const lines = [
      point === here ? `This plan: ${size(point.budget)}` : `Budget ${point.label}`,
      exactSize(point.budget),
      `${percent(point.cost)} more cost, ${percent(point.flops)} more FLOPs`,
    ];
    return {
      lines,
      box: [Number(point.budget), Number(point.budget), ...chart.y.range],
      style: "line",
    };
  }

  const chart = new Chart({
    label: "Added cost against budget",
    height: 240,
    x: { range: [Math.max(0, low - margin), high + margin], axis: byteAxis },
    y: { range: [0, Math.max(0.01, ...all.map((point) => point.cost)) * 1.15], axis: shareAxis },
    draw,
    find,
  });
  const cells = (point) => [
    point.label,
    grouped(point.budget),
    percent(point.cost),
    percent(point.flops),
  ];
  const rows = table(["Budget", "In bytes", "Added cost", "Added FLOPs"], points, cells);
  const whose =
    answers.length > 1
      ? " The budget is each rank's, and the cost that of the rank that adds the most."
      : "";
  const lead = `Added cost against budget. Each dot is a checked plan, and asking for its budget fits.${whose}${partial}`;
  const listing = element("details", {}, element("summary", {}, "The budgets as a table"), rows);
  return section("curve", title, lead, chart.node, listing);
}
