// Lays out the sections that apply to the chosen rank.

const data = JSON.parse(document.getElementById("data").textContent);
const answers = data.ranks.map((rank) => readAnswer(data.views[rank.view].answer));

function rankChooser(chosen) {
  if (data.ranks.length === 1) return data.ranks[0].name;
  const option = (rank, index) => {
    const state = answers[index].fits ? size(answers[index].bounded) : "does not fit";
    return element(
      "option",
      { selected: index === chosen },
      `Rank ${index}: ${rank.name}, ${state}`,
    );
  };
  const chooser = element("select", { ariaLabel: "Rank" }, data.ranks.map(option));
  chooser.onchange = () => {
    show(chooser.selectedIndex);
    document.querySelector("select").focus();
  };
  return [`${plural(data.ranks.length, "rank")}, showing`, chooser];
}

function stepSections(view) {
  // Which groups the reader has opened or closed, at whatever step.
  const opened = new Map();
  const liveAt = (step) =>
    Object.assign(liveSection(view, step, timeline.select, opened), {
      onkeydown: timeline.onkeydown,
    });
  const timeline = timelineSection(view, (step) => {
    const [old, focused] = [live, document.activeElement];
    const hadFocus = old.contains(focused);
    old.replaceWith((live = liveAt(step)));
    if (!hadFocus) return;
    const same = [...live.querySelectorAll("summary")].find((it) => it.path === focused.path);
    (same ?? timeline.canvas).focus({ preventScroll: true });
  });
  let live = liveAt(view.peakStep);
  return [
    timeline.node,
    live,
    view.hasRepeats && recomputedSection(view),
    view.offloads.length && offloadedSection(view),
    data.curve.length && curveSection(data.curve, answers),
    view.pools.length && arenaSection(view),
    view.segments.length && segmentsSection(view),
  ];
}

function show(chosen) {
  const view = readView(data.views[data.ranks[chosen].view]);
  const parts = [
    answerHeader(view.answer, rankChooser(chosen), data.notes),
    ...(view.steps.length ? stepSections(view) : []),
    data.ranks.some((rank) => rank.collectives.length) && collectivesSection(data, chosen),
  ];
  document.querySelector("main").replaceChildren(...parts.filter(Boolean));
}

/** A rank that does not fit, or else the one that needs the most. */
function worstRank() {
  const isWorse = (a, b) => (a.fits === b.fits ? a.bounded > b.bounded : b.fits);
  return answers.reduce(
    (worst, answer, rank) => (isWorse(answer, answers[worst]) ? rank : worst),
    0,
  );
}

if (data.ranks.length) {
  const chosen = worstRank();
  document.title = `${data.ranks[chosen].name} · Lowwater plan`;
  show(chosen);
}
