// The query at the head of a search: items or pictures, and its link for others.

import { findItem } from "./api.js";
import { cropper } from "./crop.js";
import { button, counted, fill, h, onlyLatest } from "./dom.js";
import { filePicker } from "./files.js";
import { boxOf, fileOf, preview, remember, shareable } from "./pictures.js";
import * as route from "./route.js";
import { createTextSearchForm } from "./text-search.js";
import { placeholder, thumbnail } from "./thumbnails.js";
import { metadataList } from "./tiles.js";

/** Gives the `picture` that stands beside the query, its `title` and `details`, and `show(state)`. */
export function queryHeader(gallery, { id: ids, picture: pictures, text }) {
  let subject;
  if (pictures.length === 1) subject = onePicture(pictures[0]);
  else if (pictures.length) subject = severalPictures(pictures);
  else if (ids.length === 1) subject = oneItem(gallery, ids[0]);
  else if (ids.length) subject = severalItems(gallery, ids);
  else subject = oneText(text);

  const shared = h("div.shared", { role: "status" });
  const title = h("h1.id", { tabindex: -1 }, subject.name);
  const addPictures = (files) =>
    route.go({ ...route.NO_QUERY, picture: [...pictures, ...files.map(remember)] });
  const actions = h(
    "div.row",
    null,
    pictures.length > 0 && filePicker("label.button", "Add pictures", addPictures, { multiple: true }),
    button("Copy link", () => copyLink(gallery, shared)),
    button("New search", () => route.go(route.NO_QUERY)),
  );
  const head = h("div.spread", null, h("div", null, h("span.eyebrow", null, "Query"), title), actions);

  function show(state) {
    fill(shared);
    subject.show?.(state);
  }
  return { picture: subject.picture, title, details: [head, shared, subject.about], show };
}

function oneItem(gallery, id) {
  const next = onlyLatest();
  const about = h("div");
  // The search itself reports an unknown id or a lost server.
  const show = () =>
    findItem(gallery, id, next()).then(
      (item) => fill(about, metadataList(item?.metadata)),
      () => {},
    );
  return { name: id, picture: gallery.pictures && thumbnail(gallery, id), about, show };
}

function oneText(text) {
  const form = createTextSearchForm();
  return { name: `“${text}”`, about: form.element, show: form.update };
}

function onePicture(name) {
  const file = fileOf(name);
  const crop = cropper(file, (box) => route.go({ box: box?.join(), hit: null }, { replace: true }));
  const show = (state) => crop.show(boxOf(state));
  return { name: file.name, picture: crop.stage, about: crop.controls, show };
}

function severalItems(gallery, ids) {
  const views = ids.map((id) => ({ value: id, title: id, frame: thumbnail(gallery, id) }));
  return { name: `${counted(ids.length, "item")} as one query`, about: viewList("id", views) };
}

function severalPictures(names) {
  const views = names.map((name) => {
    const file = fileOf(name);
    const frame = placeholder(file.name);
    const onload = ({ target }) => URL.revokeObjectURL(target.src);
    preview(file, { side: 256 }).then(
      ({ blob }) => fill(frame, h("img", { src: URL.createObjectURL(blob), alt: "", onload })),
      () => {},
    );
    return { value: name, title: file.name, frame };
  });
  return { name: `${counted(names.length, "picture")} as one query`, about: viewList("picture", views) };
}

/** The views of a query, each of which can be left out. `key` is their name in the link. */
function viewList(key, views) {
  const entry = ({ title, frame }, at) => {
    const onclick = () => route.go({ [key]: views.toSpliced(at, 1).map(({ value }) => value), hit: null });
    const remove = h("button.remove", { type: "button", "aria-label": `Leave out ${title}`, onclick }, "×");
    return h("li", { title }, frame, remove);
  };
  return h("ul.views", { "aria-label": "Views of the query" }, views.map(entry));
}

async function copyLink(gallery, status) {
  try {
    const { changes, exact } = await shareable(route.current());
    const link = route.link({ ...changes, gallery: gallery.name, from: null, find: null });
    const value = new URL(link, location.href).href;
    const input = h("input", { readonly: true, value, "aria-label": "Link to this search" });
    // Browsers offer the clipboard only over HTTPS and on localhost.
    const copied = await navigator.clipboard?.writeText(value).then(
      () => true,
      () => false,
    );
    const caveat = !exact && " It holds a reduced copy of the picture, so its results can differ a little.";
    fill(status, input, h("span.quiet", null, copied ? "Copied." : "Copy this link.", caveat));
    input.select();
  } catch (error) {
    fill(status, h("span.wrong", null, error.message));
  }
}
