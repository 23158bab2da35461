// A chart of rectangles. Each has `x0`, `x1`, `y0`, `y1`, a `colour`, and perhaps a `label`, or
// `isFaded`.

/** A box too small to see can be pointed at from this many pixels away. */
const REACH = 3;
const THINNEST = 0.7;

/** A label that would be cut to fewer characters is left out. */
const SHORTEST_LABEL = 8;

/** `text`, or as much of its start as fits in `room` pixels. */
function fitted(pen, text, room) {
  const { width } = pen.measureText(text);
  const count = Math.floor((text.length * room) / width) - 3;
  return width < room ? text : count >= SHORTEST_LABEL && `${text.slice(0, count)}…`;
}

function boxChart({ boxes, describe, ...options }) {
  const names = [...new Set(boxes.map((box) => box.colour))];

  function draw(chart) {
    const { pen, toX, toY, shown } = chart;
    const colours = Object.fromEntries(names.map((name) => [name, chart.colour(name)]));
    Object.assign(pen, { strokeStyle: chart.colour("paper"), lineWidth: 1, textAlign: "center" });
    let colour = null;
    for (const box of boxes) {
      if (
        box.x1 <= shown.x[0] ||
        box.x0 >= shown.x[1] ||
        box.y1 <= shown.y[0] ||
        box.y0 >= shown.y[1]
      )
        continue;
      const [x, y] = [Math.max(toX(box.x0), chart.left), Math.max(toY(box.y1), chart.top)];
      const width = Math.min(toX(box.x1), chart.right) - x;
      const height = Math.min(toY(box.y0), chart.bottom) - y;
      if (colour !== box.colour) pen.fillStyle = colours[(colour = box.colour)];
      pen.globalAlpha = box.isFaded ? 0.2 : 1;
      pen.fillRect(x, y, Math.max(width, THINNEST), Math.max(height, THINNEST));
      if (width > 3 && height > 3) pen.strokeRect(x, y, width, height);
      const label = box.label && width > 14 && height > 15 && fitted(pen, box.label, width - 6);
      if (label) {
        [pen.fillStyle, colour] = [colour === "plan" ? "#fff" : "#000", null];
        pen.fillText(label, x + width / 2, y + height / 2);
      }
    }
  }

  function find(x, y, { left, right, top, bottom, shown }) {
    const [xScale, yScale] = [
      (right - left) / (shown.x[1] - shown.x[0]),
      (bottom - top) / (shown.y[1] - shown.y[0]),
    ];
    let [nearest, least] = [null, REACH];
    for (const box of boxes) {
      const across = Math.max(box.x0 - x, x - box.x1, 0) * xScale;
      const distance = Math.max(across, Math.max(box.y0 - y, y - box.y1, 0) * yScale);
      if (distance <= least) [nearest, least] = [box, distance];
    }
    return (
      nearest && { lines: describe(nearest), box: [nearest.x0, nearest.x1, nearest.y0, nearest.y1] }
    );
  }

  return new Chart({ ...options, draw, find });
}

/** Boxes in a row for each of `names`, the first on top. They give their `lane` in place of `y`. */
function laneChart({ names, boxes, ...options }) {
  const count = names.length;
  for (const box of boxes)
    Object.assign(box, { y0: count - box.lane - 0.9, y1: count - box.lane - 0.1 });
  function axis([low, high], room) {
    const every = Math.ceil((high - low) / (room * 2));
    const short = (name) => (name.length > 14 ? `${name.slice(0, 13)}…` : name);
    const all = names.map((name, lane) => [count - lane - 0.5, short(name)]);
    return all.filter(([at], lane) => lane % every === 0 && at > low && at < high);
  }
  const y = { range: [0, count], axis, isLanes: true, least: count > 12 ? 4 : 0 };
  return boxChart({ ...options, boxes, y, height: 32 + 30 * Math.min(count, 12) }).node;
}
