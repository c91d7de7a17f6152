// Why a hit stands where it does: the two parts of its distance, and the neighbours it shares with the query.

import { button, counted, h } from "./dom.js";
import { renderGeometricMatch } from "./matched-region.js";
import { placeText } from "./moves.js";
import * as route from "./route.js";
import { thumbnail } from "./thumbnails.js";
import { grid, metadataList, searchTile } from "./tiles.js";

export const decimal = (value) => (Math.abs(value) < 1000 ? value.toFixed(3) : value.toExponential(2));

/** `off` says why nothing was re-ranked, if that is so. */
export function why(gallery, hit, { places: { before, after }, off, close, fetchQueryImage }) {
  const { id: ids, picture: pictures, text } = route.current();
  const ranks = [`Rank ${placeText(before)} plain, `, h("b", null, `${placeText(after)} re-ranked`)];
  const links = [
    h("a", { href: route.searchLink(hit.id) }, "Search from this item"),
    !pictures.length && !text && h("a", { href: route.searchLink([...ids, hit.id]) }, "Add to the query"),
  ];
  return [
    h("header.spread", null, h("h2", null, "Why"), button("Close", close, "button.close")),
    h(
      "div.subject",
      null,
      gallery.pictures && thumbnail(gallery, hit.id),
      h("div", null, h("h3.id", null, hit.id), h("p", null, ranks), h("p.links", null, links)),
    ),
    metadataList(hit.metadata),
    renderGeometricMatch(gallery, hit, fetchQueryImage),
    reasons(gallery, hit, after, off),
  ];
}

function reasons(gallery, hit, after, off) {
  const { explanation } = hit;
  if (explanation?.geometric_part && (off || explanation.jaccard === null)) {
    const text = `Without the matched region, it would be ${decimal(hit.distance - explanation.geometric_part)}.`;
    return [total(hit), h("p.quiet", null, text)];
  }
  if (off) return [total(hit), h("h3", null, "Re-ranking is off"), h("p.quiet", null, off)];
  if (!explanation) {
    const cause = after.rank ? "another item of its group" : "many others";
    const plain = decimal(hit.original_distance);
    return h("p.quiet", null, `Its plain distance is ${plain}, but re-ranking prefers ${cause}.`);
  }
  if (explanation.jaccard === null) {
    const text = "This method uses no reciprocal neighbours, so the distance has one part.";
    return [total(hit), h("p.quiet", null, text)];
  }
  return [total(hit), parts(explanation), shared(gallery, explanation)];
}

const total = (hit) =>
  h(
    "h3.spread",
    null,
    h("span", null, "Distance ", h("span.total", null, decimal(hit.distance))),
    h("span.quiet", null, `plain ${decimal(hit.original_distance)}`),
  );

function parts({ jaccard, scaled_distance, jaccard_part, distance_part, geometric_part }) {
  const bar = (kind, length) =>
    h(`span.${kind}`, { style: { width: `${(100 * length) / Math.max(1, jaccard_part + distance_part)}%` } });
  const line = (kind, name, source, part) =>
    h(
      "tr",
      null,
      h("th", { scope: "row" }, h(`i.swatch.${kind}`), name, h("span.quiet", null, source)),
      h("td", null, decimal(part).replace("-", "−")),
    );
  return [
    h("div.parts", { "aria-hidden": "true" }, bar("jaccard", jaccard_part), bar("original", distance_part)),
    h(
      "table.terms",
      null,
      line(
        "jaccard",
        "Neighbourhood part",
        `from a neighbourhood distance of ${decimal(jaccard)}`,
        jaccard_part,
      ),
      line(
        "original",
        "Distance part",
        `from a scaled distance of ${decimal(scaled_distance)}`,
        distance_part,
      ),
      geometric_part < 0 && line("geometric", "Geometric part", "from the matched region", geometric_part),
    ),
  ];
}

function shared(gallery, { shared: heaviest, shared_count: count }) {
  if (!count) {
    return [
      h("h3", null, "No shared neighbours"),
      h("p.quiet", null, "Only its distance to the query speaks for this hit."),
    ];
  }
  const tileOf = ({ id, weight }) => {
    const said = `weight ${decimal(weight)}`;
    const element = searchTile(gallery, id, { said: [said] }, { title: `${id}\n${said}` });
    element.append(h("span.weight", { style: { width: `${(100 * weight) / heaviest[0].weight}%` } }));
    return element;
  };
  const which = heaviest.length < count ? `: the ${heaviest.length} heaviest` : "";
  return [
    h("h3", null, counted(count, "shared neighbour")),
    h("p.quiet", null, `Reciprocal neighbours of both the query and this hit${which}, with their weights.`),
    grid("Shared neighbours", heaviest.map(tileOf), "ol.grid.small"),
  ];
}
