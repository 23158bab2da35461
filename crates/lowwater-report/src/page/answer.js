// The top of the page: one sentence, and the figures behind it.

function verdict({ fits, budget, bounded, least, peak, plainPeak, cost, isForArena }) {
  if (!fits) {
    return `No plan was found within ${size(budget)}. The least budget that works is ${least}.`;
  }
  const price = cost > 0 ? `for ${percent(cost)} more cost` : "at no added cost";
  if (isForArena) return `The model runs in an arena of ${size(bounded)}, ${price}.`;
  if (size(peak) === size(plainPeak)) return `The peak stays at ${size(peak)}, ${price}.`;
  const change = peak < plainPeak ? "falls" : "rises";
  return `The peak ${change} from ${size(plainPeak)} to ${size(peak)}, ${price}.`;
}

function answerHeader(answer, source, notes) {
  const figure = (id, label, value, detail) =>
    element(
      "div",
      { id },
      element("dt", {}, label),
      element("dd", {}, value, element("small", {}, detail)),
    );
  const bytes = (id, label, count) =>
    count !== null && figure(id, label, size(count), exactSize(count));
  const figures = [
    bytes("before", "Peak before", answer.plainPeak),
    bytes("peak", "Peak after", answer.peak),
    bytes("arena-size", "Arena", answer.arena),
    bytes("budget", answer.isForArena ? "Arena budget" : "Budget", answer.budget),
    bytes("floor", "Floor", answer.floor),
    figure("cost", "Added cost", percent(answer.cost), `${percent(answer.flops)} more FLOPs`),
  ];
  const isBelowFloor = !answer.fits && answer.budget < answer.floor;
  const reason = isBelowFloor ? "The budget is below the floor, so no schedule can meet it. " : "";
  const misfit = !answer.fits && `${reason}This page shows the least plan that was found.`;
  return element(
    "header",
    { className: answer.fits ? "" : "misfit" },
    element("div", { className: "source" }, element("strong", {}, "Lowwater"), source),
    element("h1", {}, verdict(answer)),
    element("dl", { className: "figures" }, figures),
    [misfit, ...notes].map((note) => note && element("p", { className: "note" }, note)),
  );
}
