// The Groups section: the gallery's clusters, or its duplicates, as rows of pictures.

import { send } from "./api.js";
import { clusterRow, duplicatesRow } from "./group-rows.js";
import {
  button,
  card,
  choice,
  counted,
  failure,
  field,
  fill,
  h,
  loading,
  notice,
  onlyLatest,
  setText,
  withCode,
} from "./dom.js";
import { createFitPanel } from "./fit.js";
import { findIdentityField } from "./identities.js";
import * as route from "./route.js";
import { perCent } from "./scores.js";
import { writeKeyPrompt } from "./signin.js";

const ROWS_AT_ONCE = 12;
const RESOLUTIONS = [
  ["0.25", "Much coarser"],
  ["0.5", "Coarser"],
  ["1", "Automatic"],
  ["2", "Finer"],
  ["4", "Much finer"],
];
const SEEDING = [
  ["", "Ignored"],
  ["1", "One cluster each"],
];
const KINDS = {
  clusters: {
    title: "Clusters",
    about: "Items that seem to show the same thing, found from their vectors alone.",
    path: "cluster",
    bodyOf: ({ resolution, seeded }, by) => ({
      resolution: Number(resolution ?? 1),
      by,
      seed_by: seeded ? by : null,
    }),
    working: "Clustering the gallery…",
    summary: clusterSummary,
    row: clusterRow,
    write: "name clusters",
  },
  duplicates: {
    title: "Duplicates",
    about: "Items that are near copies of one another, such as one picture saved twice.",
    path: "duplicates",
    bodyOf: ({ within }) => ({ max_distance: within && Number(within) }),
    working: "Looking for copies…",
    summary: duplicatesSummary,
    row: duplicatesRow,
    write: "delete copies",
  },
};

export function groupsView(gallery, refreshGalleries) {
  const next = onlyLatest();
  const controls = groupControls();
  const access = h("div");
  const outcome = h("div");
  const fit = createFitPanel(gallery, () => refreshGalleries(["version"]));
  /** What the rows on the page answer. Grouping a large gallery is slow, so it is not repeated unchanged. */
  let answered = null;

  async function update(state) {
    const signal = next();
    const kind = state.show === "duplicates" ? KINDS.duplicates : KINDS.clusters;
    controls.show(kind, state);
    showAccess(kind);
    fit.element.hidden = kind !== KINDS.clusters || !mayChange();
    fit.update();
    outcome.ariaBusy = "true";
    await refreshGalleries();
    const question = JSON.stringify([kind.path, kind.bodyOf(state, ""), gallery.version, mayChange()]);
    if (signal.aborted) return;
    if (question !== answered) {
      answered = null;
      fill(outcome, card(loading(kind.working)));
      try {
        const by = await findIdentityField(gallery, signal);
        const body = kind.bodyOf(state, by);
        const reply = await send(kind.path, body, { gallery, signal });
        // Seeded clusters agree with the names by construction, so their score says nothing.
        showGroups(kind, body.seed_by ? { ...reply, scores: null } : reply, by);
        answered = question;
      } catch (error) {
        if (signal.aborted) return;
        fill(outcome, card(failure("The groups cannot be found", error, () => update(state))));
      }
    }
    outcome.ariaBusy = null;
  }

  const mayChange = () => gallery.mayWrite && !gallery.read_only;

  /** Says what keeps the user from changing the gallery, if anything does. */
  function showAccess(kind) {
    fill(access);
    if (gallery.read_only) {
      fill(access, h("p.quiet", null, withCode(`This gallery is read-only: ${gallery.read_only}.`)));
    } else if (!gallery.mayWrite) {
      fill(access, writeKeyPrompt(kind.write, refreshGalleries));
    }
  }

  function showGroups(kind, reply, identityField) {
    const groups = reply.clusters.filter((ids) => ids.length > 1);
    const context = {
      gallery,
      mayChange: mayChange(),
      field: identityField ?? "identity",
      files: new Map(Object.entries(reply.files ?? {})),
      onWrite: refreshGalleries,
    };
    const rows = h("ol.groups", { "aria-label": kind.title });
    const more = button("Show more", () => addRows());
    function addRows() {
      const start = rows.childElementCount;
      const added = groups.slice(start, start + ROWS_AT_ONCE);
      rows.append(...added.map((ids, at) => kind.row(context, ids, start + at + 1)));
      more.hidden = rows.childElementCount === groups.length;
    }
    addRows();
    const [heading, detail] = kind.summary(groups, reply);
    const header = h("header", null, h("h2", null, heading), h("p.quiet", null, detail));
    fill(outcome, groups.length ? card(header, rows, more) : card(notice(heading, h("p", null, detail))));
  }

  return {
    element: h(
      "div.view.stack",
      null,
      h("section.card.stack", null, controls.element, access),
      fit.element,
      outcome,
    ),
    update,
  };
}

function groupControls() {
  const change = (changes) => route.go(changes, { replace: true });
  const [title, about, tabs] = [h("h1"), h("p.quiet"), h("nav.tabs", { "aria-label": "Kinds of group" })];
  const links = Object.entries(KINDS).map(([name, kind]) => ({ name, kind, link: h("a", null, kind.title) }));
  const resolution = choice(RESOLUTIONS, null, { onchange: () => change({ resolution: resolution.value }) });
  const seeded = choice(SEEDING, null, { onchange: () => change({ seeded: seeded.value }) });
  const within = h("input", {
    type: "number",
    min: 0,
    step: "any",
    placeholder: "auto",
    onchange: () => change({ within: within.value }),
  });
  const fields = {
    clusters: field("Resolution", resolution),
    duplicates: field("Largest distance", within),
  };
  const seededField = field("Existing names", seeded);
  tabs.append(...links.map(({ link }) => link));

  function show(shown, state) {
    fill(title, shown.title);
    fill(about, shown.about);
    for (const { name, kind, link } of links) {
      link.href = route.link({ show: name });
      link.ariaCurrent = kind === shown ? "page" : null;
      fields[name].hidden = kind !== shown;
    }
    resolution.value = state.resolution ?? "1";
    seeded.value = state.seeded ? "1" : "";
    seededField.hidden = shown !== KINDS.clusters;
    setText(within, state.within);
  }
  const settings = h("div.fields", null, seededField, Object.values(fields), tabs);
  return { element: h("div.spread", null, h("div", null, title, about), settings), show };
}

function clusterSummary(groups, { clusters, scores }) {
  const alone = clusters.length - groups.length;
  const parts = [];
  if (alone) parts.push(`${counted(alone, "item is", "items are")} in no cluster.`);
  if (scores) {
    const itemCount = clusters.reduce((sum, ids) => sum + ids.length, 0);
    const covered =
      scores.labelled === itemCount
        ? `all ${counted(itemCount, "item")}`
        : `only the ${scores.labelled.toLocaleString("en")} of ${counted(itemCount, "item")} that have “${scores.by}”`;
    parts.push(
      `BCubed F-score on ${covered}, with ${counted(scores.labels, "name")}: ${perCent(scores.bcubed.f)}%.`,
    );
  }
  return [counted(groups.length, "cluster"), parts.join(" ")];
}

function duplicatesSummary(groups) {
  if (!groups.length) return ["No duplicates", "No item has a near copy. Try a larger distance."];
  const copies = groups.reduce((sum, ids) => sum + ids.length - 1, 0);
  const heading = counted(groups.length, "set of duplicates", "sets of duplicates");
  return [heading, `Keeping one of each would remove ${counted(copies, "item")}.`];
}
