// Elements and wording. Text only ever becomes text nodes, so a name cannot become markup.

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter(Boolean));
  return node;
}

function section(id, title, lead, ...children) {
  const head = [element("h2", {}, title), element("p", {}, lead)];
  return element("section", { id }, head, ...children);
}

/** Each entry has a colour's name in the style sheet, its meaning and, for a line, its style. */
function legend(...entries) {
  const entry = ([colour, meaning, line = ""]) =>
    element(
      "span",
      {},
      element("i", { className: line, style: `color: var(--${colour})` }),
      meaning,
    );
  return element("div", { className: "legend" }, entries.filter(Boolean).map(entry));
}

/** Adds `items` to `parent` a few at a time, and returns the button that asks for more. */
function paged(parent, items, render, first) {
  let shown = 0;
  const more = element("button", { className: "more", onclick: () => show(shown + 100) });
  function show(count) {
    parent.append(...items.slice(shown, count).map(render));
    shown = count;
    more.hidden = shown >= items.length;
    more.textContent = `${plural(items.length - shown, "more row")}…`;
  }
  show(items.length <= first + 2 ? items.length : first);
  return more;
}

function table(headings, items, cells) {
  const row = (tag, texts) =>
    element(
      "tr",
      {},
      texts.map((text) => element(tag, {}, text)),
    );
  const body = element("tbody", {});
  const more = paged(body, items, (item) => row("td", cells(item)), 12);
  const whole = element("table", {}, element("thead", {}, row("th", headings)), body);
  return element("div", { className: "table" }, whole, more);
}

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const unitOf = (bytes) => UNITS.findLastIndex((_, power) => !power || bytes >= 1024 ** power);
const grouped = new Intl.NumberFormat("en-US").format;
const plural = (count, noun) => `${grouped(count)} ${noun}${Number(count) === 1 ? "" : "s"}`;
const exactSize = (bytes) => plural(bytes, "byte");

const tenths = (roundingMode) =>
  new Intl.NumberFormat("en-US", {
    minimumFractionDigits: 1,
    maximumFractionDigits: 1,
    useGrouping: false,
    roundingMode,
  }).format;
// Ties go as they do in the command's summary.
const [toNearest, upwards] = ["halfEven", "ceil"].map(tenths);

function size(bytes, round = toNearest) {
  const power = unitOf(bytes);
  return `${power ? round(Number(bytes) / 1024 ** power) : bytes} ${UNITS[power]}`;
}

const fullSize = (bytes) => (bytes < 1024 ? size(bytes) : `${size(bytes)} (${exactSize(bytes)})`);

function percent(share) {
  if (share > 0 && share < 0.00005) return "<0.01%";
  return `${(share * 100).toFixed(share === 0 ? 0 : share < 0.01 ? 2 : 1)}%`;
}
