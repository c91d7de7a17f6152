// Ticking several items, on any pages of the gallery, to search with them as one query.

import { button, counted, fill, h } from "./dom.js";
import * as route from "./route.js";
import { thumbnail } from "./thumbnails.js";

const SHOWN_IN_TRAY = 8;

/** Gives the `tray` that shows the ticked items, and `offer`, which puts a tick box on each tile of a grid. */
export function itemPicker(gallery) {
  const picked = new Set();
  const tray = h("section.card.tray", { "aria-label": "Picked items", hidden: true });
  let boxes = new Map();

  function show() {
    for (const [id, box] of boxes) box.checked = picked.has(id);
    const frames = [...picked].slice(-SHOWN_IN_TRAY).map((id) => thumbnail(gallery, id));
    tray.hidden = !picked.size;
    fill(
      tray,
      gallery.pictures && frames,
      h("b", { role: "status" }, `${counted(picked.size, "item")} picked`),
      button("Clear", clear),
      button("Search as one query", search, "button.primary"),
    );
  }

  function toggle(id) {
    if (!picked.delete(id)) picked.add(id);
    show();
  }

  function clear() {
    picked.clear();
    show();
  }

  function search() {
    route.go({ ...route.NO_QUERY, id: [...picked] });
  }

  function offer(grid) {
    boxes = new Map();
    for (const tile of grid.querySelectorAll(".tile")) {
      const { id } = tile.dataset;
      // The grid is one stop of the Tab key, so the space bar on a tile stands in for its box.
      const attributes = { type: "checkbox", tabindex: -1, "aria-label": `Pick ${id}` };
      boxes.set(id, h("input.pick", { ...attributes, onchange: () => toggle(id) }));
      tile.after(boxes.get(id));
      tile.addEventListener("keydown", (event) => {
        if (event.key !== " ") return;
        event.preventDefault();
        toggle(id);
      });
    }
    show();
    return grid;
  }
  return { tray, offer };
}
