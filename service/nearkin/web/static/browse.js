// Where a search starts: the gallery's items a page at a time, an id, or pictures.

import { findItem, json } from "./api.js";
import { button, failure, fill, h, notice, onlyLatest, setText } from "./dom.js";
import { filePicker } from "./files.js";
import { itemPicker } from "./picking.js";
import * as route from "./route.js";
import { writeKeyPrompt } from "./signin.js";
import { createTextSearchForm, supportsTextSearch } from "./text-search.js";
import { captionOf, grid, searchTile } from "./tiles.js";

const PAGE = 60;
const TYPING_MILLISECONDS = 200;

/** `uploader` is null unless the gallery takes images. */
export function browseView(gallery, takePictures, uploader, refreshGalleries) {
  const next = onlyLatest();
  const picker = itemPicker(gallery);
  const finder = idFinder(gallery);
  const title = h("h2");
  const items = h("div", null, skeleton());
  const place = h("span.quiet", { role: "status" });
  const back = button("Previous", () =>
    route.go({ from: shown.offset > PAGE ? shown.offset - PAGE + 1 : null }),
  );
  const forward = button("Next", turnForward);
  const pager = h("div.row", { hidden: true }, place, back, forward);
  const advice = "Choose an item, or tick several, to compare plain and re-ranked results.";
  const intro = h(
    "div",
    null,
    h("h1", null, "Find an item’s nearest kin"),
    h("p.quiet", null, advice),
    supportsTextSearch(gallery) && createTextSearchForm().element,
    finder.form,
  );
  const start = h("section.card.start", null, intro, dropZone(gallery, takePictures));
  const adding = h("div.adding");
  let isAdding = false;
  const addToggle = button("Add photos", () => {
    isAdding = !isAdding;
    showAdding();
  });
  const header = h("header.spread", null, h("div.row.title", null, title, addToggle), pager);
  const element = h("div.stack", null, start, h("section.card", null, header, adding, items), picker.tray);
  /** The last reply of `GET /items`. */
  let shown = null;
  /** Set by Next for the `update` that follows. Unlike an offset, it skips nothing if items were deleted. */
  let cursor = null;

  function showAdding() {
    const isOpen = Boolean(uploader) && !gallery.read_only && (isAdding || !gallery.size);
    start.hidden = isOpen && !gallery.size;
    addToggle.hidden = !uploader || Boolean(gallery.read_only) || !gallery.size;
    addToggle.ariaExpanded = String(isOpen);
    adding.classList.toggle("first", !gallery.size);
    const form =
      isOpen && (gallery.mayWrite ? uploader.dropZone : writeKeyPrompt("add photos", refreshGalleries));
    fill(adding, form, uploader?.status);
  }

  function turnForward() {
    cursor = shown.next;
    route.go({ from: shown.offset + shown.items.length + 1 });
  }

  async function load(parameters) {
    const signal = next();
    items.ariaBusy = "true";
    try {
      const page = await json("items", { gallery, signal, parameters });
      if (!page.items.length && page.count) {
        await load({ ...parameters, cursor: null, offset: PAGE * Math.floor((page.count - 1) / PAGE) });
        return;
      }
      showPage(page, parameters.id_contains);
    } catch (error) {
      if (signal.aborted) return;
      pager.hidden = true;
      fill(
        items,
        failure("The items cannot be listed", error, () => load(parameters)),
      );
    }
    items.ariaBusy = null;
  }

  function showPage(page, text) {
    shown = page;
    // The user may have moved on to a search, whose address this is not.
    if (element.isConnected) route.record({ from: page.offset ? page.offset + 1 : null });
    const numbers = [page.offset + 1, page.offset + page.items.length, page.count];
    const [first, last, all] = numbers.map((number) => number.toLocaleString("en"));
    fill(place, `${first}–${last} of ${all}`);
    pager.hidden = !page.count;
    back.disabled = !page.offset;
    forward.disabled = last === all;
    if (!page.count) {
      fill(items, page.size ? notice(`No id contains “${text}”`) : !start.hidden && emptyGallery(gallery));
      return;
    }
    const tiles = page.items.map((item) =>
      searchTile(gallery, item.id, { caption: captionOf(gallery, item) }),
    );
    fill(items, picker.offer(grid("Items", tiles, "ul.grid")));
  }

  function update({ from, find }) {
    const offset = /^[1-9]\d{0,8}$/.test(from) && !cursor ? from - 1 : null;
    finder.show(find);
    showAdding();
    const part = find?.trim();
    fill(
      title,
      part ? `Ids that contain “${part}”` : gallery.size ? "Gallery" : `“${gallery.name}” is empty`,
    );
    load({ limit: PAGE, id_contains: part, cursor, offset });
    cursor = null;
  }
  return { element, update };
}

/** Typing narrows the list. Enter searches from the item with that id, or from the only one listed. */
function idFinder(gallery) {
  let timer;
  const narrow = () => {
    if (form.isConnected) route.go({ find: input.value, from: null }, { replace: true });
  };
  const oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(narrow, TYPING_MILLISECONDS);
  };
  const onsubmit = async (event) => {
    event.preventDefault();
    clearTimeout(timer);
    const text = input.value;
    // The search reports whatever went wrong.
    const id = await idMeant(gallery, text).catch(() => text);
    if (id === null) narrow();
    else route.go({ ...route.NO_QUERY, id, find: null, from: null });
  };
  const texts = { placeholder: "An id, or a part of one", "aria-label": "Item id" };
  const input = h("input", { type: "search", required: true, oninput, ...texts });
  const form = h(
    "form.row",
    { onsubmit },
    input,
    h(supportsTextSearch(gallery) ? "button" : "button.primary", null, "Search"),
  );
  return { form, show: (text) => setText(input, text) };
}

/** The id that `text` means, or null if it is a part of several. */
async function idMeant(gallery, text) {
  if (await findItem(gallery, text)) return text;
  // Pasted text often has spaces around it. An id that really has them was found above.
  if (text.trim() && text.trim() !== text) return idMeant(gallery, text.trim());
  const { items } = await json("items", { gallery, parameters: { id_contains: text, limit: 2 } });
  if (items.length > 1) return null;
  return items[0]?.id ?? text;
}

function dropZone(gallery, takePictures) {
  if (!gallery.model) {
    return h(
      "p.drop.quiet",
      null,
      "This gallery was built from vectors, so it has no model to search by picture.",
    );
  }
  const invitation = [
    h("b", null, "Drop, paste or choose a picture, or several of one thing"),
    h("span.quiet", null, `Embedded with ${gallery.model}`),
  ];
  return filePicker("label.drop", invitation, takePictures, {
    accept: "image/*,.heic,.heif",
    multiple: true,
  });
}

function skeleton() {
  const frames = Array.from({ length: PAGE }, () => h("span.thumb"));
  return h("div.grid", null, frames);
}

function emptyGallery({ name }) {
  const howTo = h("a", { href: `docs?${new URLSearchParams({ gallery: name })}` }, "PUT /items");
  return notice("This gallery is empty", h("p", null, "Add items with ", howTo, "."));
}
