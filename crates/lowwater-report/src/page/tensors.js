// What one step holds, and what is recomputed.

function liveSection(view, step, select, opened) {
  const { op, held } = view.steps[step];
  const live = view.copies.filter((copy) => copy.first <= step && step <= copy.last);
  const leaves = live.map((copy) => {
    const shared = copy.first === step ? copy.shared : 0n;
    const sharing = shared > 0 && `${size(shared)} of it lies over an input, and counts there`;
    return {
      path: copy.op ? view.pathOf(copy.op) : ["(held from the start)"],
      kind: copy.op?.kind,
      name: withinModule(copy.name ?? "workspace", copy.op) + (shared > 0 ? " (in place)" : ""),
      amount: copy.bytes - shared,
      colour: copy.colour,
      lines: () => [...describeCopy(view, copy), sharing],
    };
  });
  const isPeak = step === view.peakStep;
  const back = element("button", { onclick: () => select(view.peakStep) }, "Back to the peak");
  const lead = `Step ${grouped(step)} runs ${describeOp(op)}, and holds ${fullSize(held)}. Its tensors, ${view.grouping}: `;
  return section(
    "live",
    isPeak ? "Live at the peak" : `Live at step ${grouped(step)}`,
    [lead, !isPeak && back],
    copyLegend(live),
    tree(leaves, { separator: view.separator, show: size, noun: "tensor", opened }),
  );
}

function recomputedSection(view) {
  const total = Number(sum(view.ops, (op) => op.cost) || 1n);
  const repeated = view.ops.filter((op) => op.runs.length > 1);
  const leaves = repeated.map((op) => ({
    path: view.pathOf(op),
    kind: op.kind,
    name:
      withinModule(op.name, op) +
      (op.runs.length > 2 ? `, ${plural(op.runs.length - 1, "time")}` : ""),
    amount: op.cost * BigInt(op.runs.length - 1),
    colour: "repeat",
    lines: () => [describeOp(op), `Runs at steps ${op.runs.map(grouped).join(", ")}`],
  }));
  const repeats = plural(view.steps.length - view.ops.length, "repeat");
  const lead = `${repeats} of ${plural(repeated.length, "operator")}, out of ${grouped(view.ops.length)}. Their added cost, ${view.grouping}:`;
  const show = (cost) => percent(Number(cost) / total);
  return section(
    "recomputed",
    "What is recomputed",
    lead,
    tree(leaves, { separator: view.separator, show, noun: "operator" }),
  );
}

function offloadedSection(view) {
  const leaves = view.offloads.map(({ name, bytes, op, start, wait }) => ({
    path: op ? view.pathOf(op) : ["(held from the start)"],
    kind: op?.kind,
    name: withinModule(name, op),
    amount: bytes,
    colour: "far",
    lines: () => [name, fullSize(bytes), `Leaves between steps ${grouped(start)} and ${grouped(wait)}`],
  }));
  return section(
    "offloaded",
    "What is offloaded",
    `${view.traffic}. The tensors, ${view.grouping}:`,
    tree(leaves, { separator: view.separator, show: size, noun: "tensor" }),
  );
}
