// The arena: a map of each pool, and a list of its tensors that can be searched.

/** Paths are cut no further than this. Names that still agree are shown whole. */
const LONGEST_LABEL = 8;

/** For each name, the fewest of its last parts that no other name ends with. */
function distinctLabels(names) {
  const labels = new Map();
  let left = [...new Set(names)].map((name) => [name, name.split(";")[0].split("/")]);
  for (let depth = 1; depth <= LONGEST_LABEL && left.length; depth++) {
    const ends = Map.groupBy(left, ([, parts]) => parts.slice(-depth).join("/"));
    for (const [end, [[name], twin]] of ends) if (!twin) labels.set(name, end);
    left = left.filter(([name]) => !labels.has(name));
  }
  return (name) => labels.get(name) ?? name;
}

function poolName(view, { name }) {
  if (name) return `Pool ${name}`;
  return view.segments.length ? "The host's pool" : "The unnamed pool";
}

function arenaSection(view) {
  const labelOf = distinctLabels(view.copies.map((copy) => copy.name ?? ""));
  // An input that nothing reads still has a place, and is drawn as a sliver at the start.
  const boxes = view.copies
    .filter((copy) => copy.offset !== null)
    .map((copy) => ({
      x0: Math.max(copy.first, 0),
      x1: clamp(copy.last + 1, 0.1, view.steps.length),
      y0: Number(copy.offset),
      y1: Number(copy.offset + copy.bytes),
      colour: copy.colour,
      label: labelOf(copy.name ?? ""),
      copy,
    }));
  const charts = view.pools.map((pool, index) =>
    boxChart({
      label: "Each tensor's steps and offsets",
      height: view.pools.length > 1 ? 260 : 380,
      x: stepsAcross(view),
      y: { range: [0, Number(pool.used)], axis: byteAxis, least: 4 },
      boxes: boxes.filter((box) => box.copy.pool === index),
      describe: (box) => describeCopy(view, box.copy),
    }),
  );
  const map = (pool, index) => {
    const room = pool.capacity === null ? "" : ` of ${fullSize(exact(pool.capacity))}`;
    const title = `${poolName(view, pool)}: ${fullSize(exact(pool.used))}${room}`;
    const hasTitle = pool.name || view.pools.length > 1;
    return element("div", {}, hasTitle && element("h3", {}, title), charts[index].node);
  };
  const { arena, peak } = view.answer;
  const waste = arena > peak ? `${size(arena - peak)} more than the peak` : "no more than the peak";
  const lead = `Each box is a tensor: its steps across, and its offsets up. The arena takes ${size(arena)}, ${waste}. Drag a box to zoom.`;
  const list = tensorList(view, boxes, charts);
  return section("arena", "The arena", lead, copyLegend(view.copies), view.pools.map(map), list);
}

/** A search fades the other boxes on the `charts`, and choosing a tensor zooms to it. */
function tensorList(view, boxes, charts) {
  const largestFirst = boxes.toSorted((a, b) => b.y1 - b.y0 - (a.y1 - a.y0));
  const hasPools = view.pools.length > 1;
  const headings = ["Tensor", "Size", "Offset", "Steps", "Kind", ...(hasPools ? ["Pool"] : [])];
  const cells = ({ copy, x0, x1, y0, y1 }) => [
    element(
      "button",
      { className: "link", onclick: () => charts[copy.pool].reveal([x0, x1, y0, y1]) },
      copy.name ?? "Workspace",
    ),
    size(copy.bytes),
    grouped(copy.offset),
    copy.last < 0 ? "never read" : `${grouped(x0)} to ${grouped(x1 - 1)}`,
    copy.op?.kind ?? "input",
    ...(hasPools ? [poolName(view, view.pools[copy.pool])] : []),
  ];
  const [count, rows] = [element("small", { role: "status" }), element("div", {})];
  const search = element("input", {
    type: "search",
    ariaLabel: "Find a tensor",
    placeholder: "Name, operator or module",
  });

  function filter() {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const text = ({ name, op }) => `${name ?? "workspace"} ${op ? describeOp(op) : ""}`;
    const lacks = (copy) => (word) => !text(copy).toLowerCase().includes(word);
    for (const box of boxes) box.isFaded = words.some(lacks(box.copy));
    const found = largestFirst.filter((box) => !box.isFaded);
    count.textContent = `${grouped(found.length)} of ${grouped(boxes.length)}, largest first`;
    rows.replaceChildren(table(headings, found, cells));
    for (const chart of charts) chart.paint();
  }
  search.oninput = filter;
  filter();
  const head = element("div", { className: "search" }, element("h3", {}, "Tensors"), search, count);
  return element("div", {}, head, rows);
}
