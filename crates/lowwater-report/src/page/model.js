// One rank's data, as `view.rs` wrote it. Sizes are BigInts, and are rounded only to be drawn.

const exact = (digits) => (digits === null ? null : BigInt(digits));
const sum = (items, amount) => items.reduce((total, item) => total + amount(item), 0n);

function readAnswer(answer) {
  const read = { ...answer };
  for (const key of ["peak", "plainPeak", "floor", "arena", "budget"]) read[key] = exact(read[key]);
  read.bounded = read.isForArena && read.arena !== null ? read.arena : read.peak;
  read.fits = read.budget === null || read.bounded <= read.budget;
  return read;
}

function readView(view) {
  const ops = view.ops.map(([name, kind, module, cost]) => {
    return { name, kind, module, cost: exact(cost), runs: [] };
  });
  const steps = view.steps.map((index, step) => {
    const op = ops[index];
    const isRepeat = op.runs.push(step) > 1;
    return { op, isRepeat, held: exact(view.held[step]), before: exact(view.heldBefore[step]) };
  });
  const offloads = view.offloads.map(([name, bytes, writer, start, wait]) => {
    return { name, bytes: exact(bytes), op: ops[writer], start, wait };
  });
  const writers = new Map(offloads.map(({ name, op }) => [name, op]));
  const copies = view.copies.map(([name, bytes, shared, first, last, place, isReloaded]) => ({
    name,
    bytes: exact(bytes),
    shared: exact(shared),
    first,
    last,
    op: isReloaded ? writers.get(name) : steps[first]?.op,
    pool: place?.[0],
    offset: exact(place?.[1] ?? null),
    colour: isReloaded ? "far" : colourOfCopy(name, steps[first]),
  }));
  const hasModules = ops.some((op) => op.module);
  return {
    ...view,
    answer: readAnswer(view.answer),
    ops,
    steps,
    copies,
    offloads,
    hasRepeats: steps.length > ops.length,
    grouping: hasModules
      ? "by module"
      : ops.some((op) => op.kind)
        ? "by kind of operator"
        : "largest first",
    pathOf(op) {
      if (!hasModules) return op.kind ? [op.kind] : [];
      return op.module ? op.module.split(view.separator) : ["(in no module)"];
    },
  };
}

const colourOfRun = (step) => (step.isRepeat ? "repeat" : "plan");
const colourOfCopy = (name, step) =>
  name === null ? "workspace" : step ? colourOfRun(step) : "other";

function copyLegend(copies) {
  const used = new Set(copies.map((copy) => copy.colour));
  const meanings = {
    plan: "Computed once",
    repeat: "Recomputed",
    far: "Reloaded",
    other: "Input",
    workspace: "Workspace",
  };
  return legend(...Object.entries(meanings).filter(([colour]) => used.has(colour)));
}

/** Leaves out what the name already says. */
function describeOp({ name, kind, module }) {
  const isNew = (text) => !name.includes(text);
  return name + (isNew(kind) ? ` (${kind})` : "") + (isNew(module) ? ` in ${module}` : "");
}

/** A name without the path that an exporter put before it. */
const withinModule = (name, op) =>
  (op?.module && name.split(`${op.module}/`)[1]?.split(";")[0]) || name;

/** The lines of a copy's tooltip. */
function describeCopy(view, copy) {
  const start = copy.first < 0 ? "the start" : `step ${grouped(copy.first)}`;
  const end = copy.last === view.steps.length ? "the end" : `step ${grouped(copy.last)}`;
  const verbs = { repeat: "Recomputed by", workspace: "Used by", far: "Reloaded, and written by" };
  const verb = verbs[copy.colour] ?? "Written by";
  return [
    copy.name ?? "Workspace",
    fullSize(copy.bytes) + (copy.offset === null ? "" : ` at offset ${grouped(copy.offset)}`),
    copy.op && `${verb} ${describeOp(copy.op)}`,
    copy.last < 0 ? "Never read" : `Live from ${start} to ${end}`,
  ];
}
