// Amounts grouped by path, largest first. A group's rows are made when it is opened.

const FIRST_ROWS = 8;

/**
 * Each leaf has a `path`, a `kind`, a `name`, a BigInt `amount`, a `colour` and `lines()`.
 * `opened` says which groups are open, by path, and lets a later tree start as this one was left.
 */
function tree(leaves, { separator, show, noun, opened = new Map() }) {
  const total = sum(leaves, (leaf) => leaf.amount);
  let widest;

  function row(tag, name, detail, members) {
    const amounts = new Map();
    for (const { colour, amount } of members)
      amounts.set(colour, (amounts.get(colour) ?? 0n) + amount);
    const part = ([colour, amount]) => {
      const share = Number(amount) / Number(widest || 1n);
      return element("span", { style: `width: ${share * 100}%; background: var(--${colour})` });
    };
    return element(
      tag,
      { className: "row" },
      element("span", { className: "name" }, name, element("small", {}, detail)),
      element("span", { className: "bar" }, [...amounts].sort().map(part)),
      element("span", { className: "amount" }, show(sum(members, (leaf) => leaf.amount))),
    );
  }

  function leafRow(leaf, rest) {
    const [title, ...details] = new Set(
      [rest.join(separator), leaf.kind, leaf.name].filter(Boolean),
    );
    const point = (event) => showTip(event, leaf.lines());
    return Object.assign(row("div", title, details.join(", "), [leaf]), {
      onpointerdown: point,
      onpointermove: point,
      onpointerleave: hideTipUnlessTouched,
    });
  }

  function groupRow(members, level, depth, isOpen) {
    // A part that all members share opens nothing new, so it joins the name.
    const { path } = members[0];
    let end = level + 1;
    while (end < path.length && members.every((leaf) => leaf.path[end] === path[end])) end += 1;
    const name = path.slice(level, end).join(separator);
    const summary = row("summary", name, plural(members.length, noun), members);
    summary.path = path.slice(0, level + 1).join(separator);
    const group = element("details", {}, summary);
    const fill = () => group.children.length > 1 || group.append(list(members, end, depth + 1));
    // A toggle event comes late, perhaps after the next key.
    summary.onclick = () => {
      opened.set(summary.path, !group.open);
      fill();
    };
    if (opened.get(summary.path) ?? isOpen) {
      opened.set(summary.path, (group.open = true));
      fill();
    }
    return group;
  }

  function list(members, level, depth) {
    const groups = new Map();
    for (const leaf of members) {
      const key = leaf.path[level] ?? leaf;
      if (!groups.has(key)) groups.set(key, []);
      groups.get(key).push(leaf);
    }
    const entries = [...groups.values()].map((group) => [sum(group, (leaf) => leaf.amount), group]);
    entries.sort(([a], [b]) => Number(b - a));
    widest ??= entries[0]?.[0];
    // One group that holds most of the whole says little until it is open.
    const render = ([amount, group]) =>
      group.length === 1
        ? leafRow(group[0], group[0].path.slice(level))
        : groupRow(group, level, depth, amount * 2n > total && depth < 3);
    const rows = element("div", {});
    return element(
      "div",
      { style: `--depth: ${depth}` },
      rows,
      paged(rows, entries, render, FIRST_ROWS),
    );
  }

  return element("div", { className: "tree" }, list(leaves, 0, 0));
}
