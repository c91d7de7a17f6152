// Items as tiles, in grids that take one stop of the Tab key and the arrow keys within.

import { h } from "./dom.js";
import * as route from "./route.js";
import { thumbnail } from "./thumbnails.js";

export const textOf = (value) => (typeof value === "string" ? value : JSON.stringify(value));

/** The name that an item's metadata gives it, as `/identify` reads it by default. */
export const identityOf = (metadata) => metadata?.identity ?? metadata?.label;

/** The item's identity. Else its id, if the tile does not already show that, and never other metadata. */
export function captionOf(gallery, { id, metadata }) {
  const identity = identityOf(metadata);
  if (identity != null) return textOf(identity);
  if (!gallery.pictures) return "";
  // A bare number would read as an identity.
  return /^\d+$/.test(id) ? `id ${id}` : id;
}

/** A link if `attributes` has an `href`, and else a button. `said` is added for screen readers. */
export function tile(gallery, id, { rank, caption, note, said = [], frame }, attributes) {
  const name = [rank && `Rank ${rank}`, id, caption !== id && caption, ...said].filter(Boolean).join(", ");
  // Ids mostly differ at their ends, so one that does not fit loses its start.
  const text = h(caption === id ? "span.name.keeps-end" : "span.name", null, h("bdi", null, caption));
  return h(
    attributes.href ? "a.tile" : "button.tile",
    { "data-id": id, title: id, "aria-label": name, ...attributes },
    frame ?? thumbnail(gallery, id),
    rank && h("span.rank", null, rank),
    (caption || note) && h("span.caption", null, caption && text, note),
  );
}

/** A tile that starts a search from its item. */
export const searchTile = (gallery, id, shown, attributes) =>
  tile(gallery, id, shown, { href: route.searchLink(id), ...attributes });

export function grid(name, tiles, tag = "ol.grid") {
  const stopAt = (chosen) => tiles.forEach((one) => (one.tabIndex = one === chosen ? 0 : -1));
  const tileAt = ({ target }) => target.closest("li").querySelector(".tile");
  const onkeydown = (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const at = tiles.indexOf(tileAt(event));
    const columns = getComputedStyle(event.currentTarget).gridTemplateColumns.split(" ").length;
    const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns };
    const next = tiles[{ Home: 0, End: tiles.length - 1 }[event.key] ?? at + steps[event.key]];
    if (!next) return;
    event.preventDefault();
    next.focus();
  };
  stopAt(tiles[0]);
  return h(
    tag,
    { "aria-label": name, onkeydown, onfocusin: (event) => stopAt(tileAt(event)) },
    tiles.map((one) => h("li", null, one)),
  );
}

export const column = (title, about, content) =>
  h("section.column", null, h("header", null, h("h2", null, title), h("p.quiet", null, about)), content);

/** Pointing at a tile also marks the same item's other tiles in `element`. */
export function marksTwins(element) {
  const mark = ({ target }) => {
    const id = target.closest(".tile")?.dataset.id;
    for (const one of element.querySelectorAll(".tile")) one.classList.toggle("twin", one.dataset.id === id);
  };
  for (const type of ["pointerover", "pointerleave", "focusin"]) element.addEventListener(type, mark);
  return element;
}

export function metadataList(metadata) {
  const pairs = Object.entries(metadata ?? {});
  const pair = ([name, value]) => h("div", null, h("dt", null, name), h("dd", null, textOf(value)));
  return pairs.length > 0 && h("dl.metadata", null, pairs.map(pair));
}
