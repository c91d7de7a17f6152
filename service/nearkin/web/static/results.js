// Plain and re-ranked hits side by side, and the Why panel for one of them.

import { fill, h, notice } from "./dom.js";
import { isUnknownLabel } from "./identities.js";
import { hasGeometricMatch } from "./matched-region.js";
import { movement, movesLegend, placesIn, rise } from "./moves.js";
import * as route from "./route.js";
import { captionOf, column, grid, identityOf, marksTwins, tile } from "./tiles.js";
import { decimal, why } from "./why.js";

const METRICS = { cosine: "cosine distance", l2: "Euclidean distance", ip: "inner product" };

/**
 * Both lists reach past the `k` hits that are shown, so that a mark can say where a hit came from or went.
 * `method` has the `title` of the re-ranking and, if that leaves the order as it is, why it is `off`.
 */
export function results(
  gallery,
  plain,
  reranked,
  { k, groupBy, method, verified, isText, queryIdentity, fetchQueryImage },
) {
  if (!reranked.length) {
    return h("section.card", null, notice("No hits", h("p", null, "No other item matches this search.")));
  }
  const placesOf = placesIn(plain, reranked, groupBy);
  // A text has the plain order by default, so there is nothing to compare.
  const isOneList = isText && Boolean(method.off);
  const isNamed =
    queryIdentity != null && typeof queryIdentity !== "object" && !isUnknownLabel(queryIdentity);
  const sharesName = (hit) => isNamed && identityOf(hit.metadata) === queryIdentity;
  const withTally = (title, hits) => [
    title,
    isNamed &&
      !groupBy &&
      h(
        "span.agreement.id",
        null,
        `${hits.filter(sharesName).length} of ${hits.length} are “${queryIdentity}”`,
      ),
  ];
  const tileOf = (hit, at) => {
    const { note, said } = isOneList ? { said: "" } : movement(placesOf(hit));
    const onclick = ({ currentTarget }) => {
      choose(hit.id);
      currentTarget.scrollIntoView({ block: "nearest" });
    };
    const title = `${hit.id}\ndistance ${decimal(hit.distance)}\n${said}`;
    const shown = { rank: at + 1, caption: captionOf(gallery, hit), note, said: [said] };
    return tile(gallery, hit.id, shown, { onclick, title, "data-shares-name": sharesName(hit) });
  };
  const first = reranked.slice(0, k);
  const [left, right] = [plain.slice(0, k).map(tileOf), first.map(tileOf)];
  const entered = first.filter((hit) => (placesOf(hit).before.rank ?? Infinity) > k).length;
  const roseMost = first.reduce((best, hit) => (rise(placesOf(hit)) > rise(placesOf(best)) ? hit : best));
  const steps = [!method.off && method.title, verified && "Geometry verified"].filter(Boolean);
  const outcome = steps.length
    ? `${steps.join(" · ")} · ${entered} new in the first ${first.length}`
    : "Re-ranking is off";
  const defaultHit = first.find((hit) => hasGeometricMatch(hit.explanation)) ?? roseMost;
  const panel = h("aside.card.why", { "aria-label": "Why" });
  const nearest = `Nearest by ${METRICS[gallery.metric]}`;
  const lists = isOneList
    ? [h("header", null, h("h2", null, "Results"), h("p.quiet", null, nearest)), grid("Results", right)]
    : [
        h(
          "div.sides",
          null,
          column(withTally("Plain", plain.slice(0, k)), nearest, grid("Plain results", left)),
          column(withTally("Re-ranked", first), outcome, grid("Re-ranked results", right)),
        ),
        movesLegend(),
      ];
  let explained = null;

  function explain(id) {
    const hit = [...reranked, ...plain].find((one) => one.id === id) ?? defaultHit;
    panel.classList.toggle("open", hit.id === id);
    if (hit === explained) return;
    explained = hit;
    for (const one of [...left, ...right]) one.ariaPressed = String(one.dataset.id === hit.id);
    const off = isOneList
      ? "A text lies far from all images, so it has no reciprocal neighbours."
      : method.off;
    fill(panel, why(gallery, hit, { places: placesOf(hit), off, close, fetchQueryImage }));
  }

  function choose(id) {
    route.record({ hit: id });
    explain(id);
  }

  function close() {
    const opener = [...right, ...left].find((one) => one.dataset.id === explained.id);
    if (panel.contains(document.activeElement)) opener?.focus();
    choose(null);
  }

  explain(route.current().hit);
  const onkeydown = ({ key }) => key === "Escape" && close();
  return marksTwins(h("div.results", { onkeydown }, h("div.card.stack", null, lists), panel));
}
