// Sections that lay boxes out in lanes: the segments and the collectives.

function segmentsSection(view) {
  const backends = [...new Set(view.segments.map((segment) => segment.backend))];
  const segments = view.segments.map(({ backend, ops }, index) => {
    return { backend, number: index + 1, ops: ops.map((op) => view.ops[op]) };
  });
  const owners = new Map(segments.flatMap((segment) => segment.ops.map((op) => [op, segment])));
  const boxes = [];
  view.steps.forEach(({ op }, step) => {
    const segment = owners.get(op);
    if (segment && boxes.at(-1)?.segment === segment) return (boxes.at(-1).x1 += 1);
    const lane = segment ? backends.indexOf(segment.backend) : backends.length;
    const colour = segment ? "plan" : "other";
    boxes.push({
      x0: step,
      x1: step + 1,
      lane,
      colour,
      label: segment && `${segment.number}`,
      segment,
      op,
    });
  });
  const span = ({ ops }) => [ops[0], ops.at(-1)].map((op) => op?.name ?? "");
  const describe = ({ segment, op }) =>
    segment
      ? [
          `Segment ${segment.number}, on ${segment.backend}`,
          plural(segment.ops.length, "operator"),
          span(segment).join(" to "),
        ]
      : ["On the host", describeOp(op)];
  const chart = laneChart({
    label: "The back end of each step",
    names: [...backends, "host"],
    x: stepsAcross(view),
    boxes,
    describe,
  });
  const cells = (segment) => [
    `${segment.number}`,
    segment.backend,
    grouped(segment.ops.length),
    ...span(segment),
  ];
  const lead = `${plural(segments.length, "segment")}, and ${plural(view.ops.length - owners.size, "operator")} in none, copies included. Where each step runs:`;
  return section(
    "segments",
    "Segments",
    lead,
    chart,
    table(["Segment", "Back end", "Operators", "First", "Last"], segments, cells),
  );
}

/** The map is of every rank, and the table of the `chosen` one. */
function collectivesSection(data, chosen) {
  const nameOf = (rank, call) => {
    const { ops, steps } = data.views[rank.view];
    return ops[steps[call.step]][0];
  };
  const boxes = data.ranks.flatMap((rank, lane) =>
    rank.collectives.map((call, index) => {
      const colour = lane === chosen ? "plan" : "plan-light";
      return { x0: index, x1: index + 1, lane, colour, label: call.key, rank, call };
    }),
  );
  const when = ({ step, lastStep }) =>
    step === lastStep ? grouped(step) : `${grouped(step)} to ${grouped(lastStep)}`;
  const describe = ({ rank, call, lane }) => [
    `Key ${call.key}: ${nameOf(rank, call)}`,
    `Step ${when(call)} of rank ${lane}`,
    `${call.operation ?? "A call"} among ${call.group}`,
    call.waitsFor.length && `The plan makes it wait for key ${call.waitsFor.join(", ")}`,
  ];
  const most = data.ranks.reduce((count, rank) => Math.max(count, rank.collectives.length), 0);
  const chart = laneChart({
    label: "The collectives of each rank, in order",
    names: data.ranks.map((_, lane) => `rank ${lane}`),
    x: { range: [0, most], axis: stepAxis, least: 4 },
    boxes,
    describe,
  });
  const rank = data.ranks[chosen];
  const cells = (call) => [
    call.key,
    nameOf(rank, call),
    when(call),
    call.group,
    call.waitsFor.join(", "),
  ];
  const rows = table(
    ["Key", "Operator", "Step", "Group", "Made to wait for"],
    rank.collectives,
    cells,
  );
  const lead = "The keys of each rank's collectives, in the order that it calls them.";
  return section(
    "collectives",
    "Order of collectives",
    lead,
    chart,
    element("h3", {}, `Rank ${chosen}`),
    rows,
  );
}
