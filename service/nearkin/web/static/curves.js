// A report's curves as SVG: a colour for each subset, dashed before re-ranking.

import { h, svg } from "./dom.js";
import { perCent } from "./scores.js";

const [WIDTH, HEIGHT] = [460, 270];
const PLOT = { left: 46, right: WIDTH - 14, top: 10, bottom: HEIGHT - 40 };
const FIFTHS = [0, 1, 2, 3, 4, 5].map((step) => step / 5);

/** A fraction in per cent, with no more digits than a label needs. */
export const shortPerCent = (fraction) => String(Number((100 * fraction).toPrecision(2)));

/**
 * By the report's `curves.kind`. `scale` spaces the values of x, `ticks` picks those that get a `label`,
 * `place` names one for a reading, and `floor` gives the bottom of the vertical axis.
 */
const LINEAR = {
  scale: (value) => value,
  ticks: (x) => FIFTHS.map((part) => Math.max(x[0], part * x.at(-1))),
  label: shortPerCent,
  floor: () => 0,
};
const KINDS = {
  precision_recall: {
    ...LINEAR,
    title: "Precision and recall",
    across: "Recall, %",
    up: "Precision, %",
    place: (recall) => `${shortPerCent(recall)}% recall`,
  },
  cmc: {
    ...LINEAR,
    title: "Cumulative matches (CMC)",
    across: "Rank",
    up: "Queries matched, %",
    label: Math.round,
    place: (rank) => `rank ${rank}`,
    // These curves lie close to the top, so their axis starts at a round number beneath them.
    floor: (lowest) => 1 - [0.05, 0.1, 0.25, 0.5, 1].find((span) => lowest >= 1 - span),
  },
  open_set: {
    ...LINEAR,
    title: "Open-set identification",
    across: "False alarms, % of impostors",
    up: "Found, % of known queries",
    scale: Math.log10,
    ticks: (x) => [0.0001, 0.001, 0.01, 0.1, 1].filter((rate) => rate >= 0.999 * x[0]),
    place: (rate) => `${shortPerCent(rate)}% false alarms`,
  },
};

export function curves({ kind: name, x, baseline, reranked }, plainName) {
  const kind = KINDS[name];
  const lines = linesOf(baseline, reranked, plainName);
  const floor = kind.floor(Math.min(...lines.flatMap(({ values }) => values)));
  const [first, last] = [x[0], x.at(-1)].map(kind.scale);
  const toX = (value) =>
    PLOT.left + ((kind.scale(value) - first) / (last - first)) * (PLOT.right - PLOT.left);
  const toY = (value) => PLOT.bottom - ((value - floor) / (1 - floor)) * (PLOT.bottom - PLOT.top);
  const cursor = svg("line.cursor", { y1: PLOT.top, y2: PLOT.bottom, visibility: "hidden" });
  const readings = lines.map(() => h("b"));
  const where = h("li.quiet");
  let pointed = null;

  function read(at) {
    pointed = at;
    cursor.setAttribute("visibility", "visible");
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, toX(x[at]));
    lines.forEach(({ values }, line) => (readings[line].textContent = perCent(values[at])));
    where.textContent = `at ${kind.place(x[at])}`;
  }

  function stopReading() {
    pointed = null;
    cursor.setAttribute("visibility", "hidden");
    for (const element of [...readings, where]) element.textContent = "";
  }

  const onpointermove = ({ clientX }) => {
    const { left, width } = chart.getBoundingClientRect();
    const distances = x.map((value) => Math.abs(toX(value) - ((clientX - left) / width) * WIDTH));
    read(distances.indexOf(Math.min(...distances)));
  };
  const onkeydown = ({ key }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (step && pointed === null) read(0);
    else if (step && pointed + step in x) read(pointed + step);
  };
  const polyline = ({ values, style }) =>
    svg(`polyline.${style}`, { points: values.map((y, at) => `${toX(x[at])},${toY(y)}`).join(" ") });
  const chart = svg(
    "svg",
    {
      viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
      role: "img",
      tabindex: 0,
      "aria-label": `${kind.title}. The arrow keys read its values.`,
      onpointermove,
      onpointerleave: stopReading,
      onkeydown,
    },
    axes(kind, x, floor, toX, toY),
    cursor,
    lines.map(polyline),
  );
  const legend = lines.map(({ name, style }, line) => h("li", null, h(`i.${style}`), name, readings[line]));
  return h(
    "section.card.curves",
    null,
    h("h2", null, kind.title),
    chart,
    h("ul.legend", { "aria-live": "polite" }, legend, where),
  );
}

function linesOf(baseline, reranked, plainName) {
  const subsets = Object.keys(baseline);
  return subsets.flatMap((subset, at) => {
    const named = (side) => (subsets.length > 1 ? `${side}, ${subset}` : side);
    const plain = { name: named(plainName), values: baseline[subset], style: `series-${at}` };
    if (!reranked) return [plain];
    const solid = { name: named("Re-ranked"), values: reranked[subset], style: plain.style };
    return [{ ...plain, style: `${plain.style}.dashed` }, solid];
  });
}

function axes(kind, x, floor, toX, toY) {
  const label = (attributes, text) => svg("text", { "text-anchor": "middle", ...attributes }, text);
  const rule = (value) => [
    svg("line.rule", { x1: PLOT.left, x2: PLOT.right, y1: toY(value), y2: toY(value) }),
    label({ x: PLOT.left - 8, y: toY(value) + 4, "text-anchor": "end" }, Math.round(100 * value)),
  ];
  return [
    FIFTHS.map((part) => rule(floor + part * (1 - floor))),
    kind.ticks(x).map((value) => label({ x: toX(value), y: PLOT.bottom + 17 }, kind.label(value))),
    label({ x: (PLOT.left + PLOT.right) / 2, y: HEIGHT - 4 }, kind.across),
    label({ transform: `translate(11 ${(PLOT.top + PLOT.bottom) / 2}) rotate(-90)` }, kind.up),
  ];
}
