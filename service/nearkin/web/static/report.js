// An evaluation report: the change in the main score, the table, the curves and the examples.

import { curves, shortPerCent } from "./curves.js";
import { button, counted, h } from "./dom.js";
import { examplesView } from "./examples.js";
import { perCent, scoreName, signed } from "./scores.js";
import { describe } from "./settings.js";
import { ROLES } from "./uploads.js";

export function reportView(gallery, report) {
  const about = [`Protocol ${report.protocol}`, report.reranked && describe(report.rerank)]
    .filter(Boolean)
    .join(" · ");
  const scores = h(
    "section.card.stack",
    null,
    h(
      "header.spread",
      null,
      h("div", null, h("h2", { tabindex: -1 }, "Scores"), h("p.quiet", null, about), sources(report)),
      button("Save as JSON", () => save(report, `${gallery.name}-report.json`)),
    ),
    report.change &&
      h(
        "div.headlines",
        null,
        Object.keys(report.change).map((subset) => headline(report, subset)),
      ),
    h("div.scrolls", { tabindex: 0, role: "region", "aria-label": "Scores in per cent" }, table(report)),
    h("p.quiet", null, "In per cent.", formula(report), skipped(report)),
    report.open_set && openSet(report.open_set),
    report.notes.map((note) => h("p.note", null, note)),
  );
  return h(
    "div.stack",
    null,
    h("div.report", null, scores, curves(report.curves, plainName(report))),
    report.examples && examplesView(gallery, report.examples),
  );
}

function sources({ files, labels_from }) {
  const roles = Object.keys(ROLES).filter((role) => files[role]);
  const named = roles.map((role) => `${ROLES[role]}: ${files[role]}`);
  if (labels_from) named.push(`Labels from: ${labels_from}`);
  return h("p.quiet.id", null, named.join(" · "));
}

function plainName(report) {
  if (report.open_set) return "Identified";
  return report.files.ranking ? "Ranking" : "Plain";
}

function formula({ baseline, ap_formula }) {
  const hasAveragePrecision = Object.keys(Object.values(baseline)[0]).some((name) => name.startsWith("map"));
  return hasAveragePrecision && ` Average precision is ${ap_formula}.`;
}

/** How the thresholds that the gallery sets for itself did on these queries. */
function openSet({ identities, known, strangers, served }) {
  const card = ({ asked, false_alarms, found }) =>
    h(
      "div.headline",
      null,
      h("span.eyebrow", null, `Served, asked for ${shortPerCent(asked)}% false alarms`),
      h("p", null, h("b", null, `${perCent(found)}%`), h("span.quiet", null, "found")),
      h("span.quiet", null, `at ${perCent(false_alarms)}% false alarms`),
    );
  const enrolled = counted(identities, "enrolled identity", "enrolled identities");
  const queries = `${counted(known, "query", "queries")} of ${enrolled}`;
  const difference = "The table has the best threshold for these queries. The cards have the server’s own.";
  return [
    h("div.headlines", null, served.map(card)),
    h("p.quiet", null, `${queries}, and ${counted(strangers, "impostor")}. `, difference),
  ];
}

function headline(report, subset) {
  const { score, difference, low, high, gained, lost, unchanged } = report.change[subset];
  const [before, after] = [report.baseline, report.reranked].map((side) => perCent(side[subset][score]));
  const share = ([kind, count]) => count > 0 && h(`span.${kind}`, { style: { flex: count } });
  return h(
    "div.headline",
    null,
    h("span.eyebrow", null, scoreName(score), subset !== "all" && `, ${subset}`),
    h("p", null, h("span.quiet", null, `${before} → `), h("b", null, after), " ", signed(difference)),
    h("span.quiet", null, `95% interval ${perCent(low)} to ${perCent(high)}`),
    h("div.tally", { "aria-hidden": "true" }, Object.entries({ gained, unchanged, lost }).map(share)),
    h("span.quiet", null, `${counted(gained, "query", "queries")} gained, ${lost.toLocaleString("en")} lost`),
  );
}

function table(report) {
  const subsets = Object.keys(report.baseline);
  const names = Object.keys(report.baseline[subsets[0]]).filter((name) => name !== "queries");
  const sides = [
    [plainName(report), report.baseline],
    ["Re-ranked", report.reranked],
  ].filter(([, side]) => side);
  const row =
    (subset) =>
    ([title, side], at) => {
      const scores = side[subset];
      const cell = (name) => {
        const better = sides.some(([, other]) => scores[name] > other[subset][name]);
        return h(better ? "td.better" : "td", null, perCent(scores[name]));
      };
      return h(
        "tr",
        null,
        subsets.length > 1 && !at && h("th", { scope: "rowgroup", rowspan: sides.length }, subset),
        h("th", { scope: "row" }, title),
        names.map(cell),
        h("td", null, scores.queries.toLocaleString("en")),
      );
    };
  const heads = [...names.map(scoreName), "Queries"].map((name) => h("th", { scope: "col" }, name));
  return h(
    "table.scores",
    null,
    h("thead", null, h("tr", null, h("td", { colspan: subsets.length > 1 ? 2 : 1 }), heads)),
    subsets.map((subset) => h("tbody", null, sides.map(row(subset)))),
  );
}

function skipped(report) {
  const some = Object.entries(report.skipped).filter(([, count]) => count);
  const parts = some.map(
    ([subset, count]) => counted(count, "query", "queries") + (subset === "all" ? "" : ` in ${subset}`),
  );
  return parts.length > 0 && ` Left out for having no positives: ${parts.join(", ")}.`;
}

function save(report, download) {
  const href = URL.createObjectURL(new Blob([JSON.stringify(report)], { type: "application/json" }));
  h("a", { href, download }).click();
  URL.revokeObjectURL(href);
}
