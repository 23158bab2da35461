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

/** A cell with fewer characters, such as a number, stays on one line. */
const SHORT_CELL = 18;

function table(headings, items, cells) {
  const cell = (content, column) => {
    const node = element("td", { className: content.length < SHORT_CELL ? "short" : "" }, content);
    // On a phone, a table of many columns shows each heading beside its cell.
    node.dataset.heading = headings[column];
    return node;
  };
  const body = element("tbody", {});
  const more = paged(body, items, (item) => element("tr", {}, cells(item).map(cell)), 12);
  const names = headings.map((text) => element("th", {}, text));
  const head = element("thead", {}, element("tr", {}, names));
  const whole = element("table", { className: headings.length > 4 ? "wide" : "" }, head, body);
  return element("div", { className: "table" }, whole, more);
}

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const unitOf = (bytes) => UNITS.findLastIndex((_, power) => !power || bytes >= 1024 ** power);
const grouped = new Intl.NumberFormat("en-US").format;
const plural = (count, noun) => `${grouped(count)} ${noun}${Number(count) === 1 ? "" : "s"}`;
const exactSize = (bytes) => plural(bytes, "byte");

const tenths = new Intl.NumberFormat("en-US", {
  minimumFractionDigits: 1,
  maximumFractionDigits: 1,
  useGrouping: false,
  roundingMode: "halfEven",
}).format;

/** As `lowwater::size::show`: ties go to even, and 1024.0 KiB is 1.0 MiB. */
function size(bytes) {
  const power = unitOf(bytes);
  if (!power) return `${bytes} B`;
  const text = tenths(Number(bytes) / 1024 ** power);
  return text === "1024.0" ? `1.0 ${UNITS[power + 1]}` : `${text} ${UNITS[power]}`;
}

const fullSize = (bytes) => (bytes < 1024 ? size(bytes) : `${size(bytes)} (${exactSize(bytes)})`);

function percent(share) {
  if (share > 0 && share < 0.00005) return "<0.01%";
  return `${(share * 100).toFixed(share === 0 ? 0 : share < 0.01 ? 2 : 1)}%`;
}
