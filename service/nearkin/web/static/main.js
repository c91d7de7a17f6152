// Starts the page, and shows the section and gallery that the link names.
//
// Others write to a gallery while the page is open. So a view keeps no results: each `update` asks the
// server again, and the list of galleries is read again with it.

import { json, server } from "./api.js";
import { counted, failure, fill, h, loading, notice, onlyLatest } from "./dom.js";
import { evaluateView } from "./evaluate.js";
import { createGalleryForm } from "./gallery-form.js";
import { groupsView } from "./groups.js";
import { storeKey, storedKey } from "./key.js";
import * as route from "./route.js";
import { learnSchemas } from "./schemas.js";
import { searchView } from "./search.js";
import { keyForm } from "./signin.js";
import { renewThumbnails } from "./thumbnails.js";

/** `makeView` takes a gallery and a function that reads its state again, and gives `{element, update}`. */
const SECTIONS = new Map([
  ["search", { title: "Search", makeView: searchView }],
  ["groups", { title: "Groups", makeView: groupsView }],
  ["evaluate", { title: "Evaluate", makeView: evaluateView }],
]);
/** What a view is built around. It is made again when one of these changes. */
const BUILT_ON = ["model", "pictures", "dimension", "metric", "text_search"];
/** What a view shows besides its results. */
const SHOWN = [...BUILT_ON, "rerank", "reason", "read_only", "mayWrite", "fitted_on"];

const [main, picker, facts, create, forget] = ["main", "gallery", "facts", "create", "forget"].map((id) =>
  document.getElementById(id),
);
const nextLoad = onlyLatest();
/** By name. Each stays one object, which is updated in place, so that views see its present state. */
const galleries = new Map();
/** Views outlive a change of section, so that a report is still there after a look at a search. */
const views = new Map();
/** The last reply of `/galleries`. Null until there is one, and while a key is asked for. */
let listing = null;
/** Replies can overtake one another, so they are numbered. */
const refreshes = { started: 0, taken: 0 };

async function start() {
  const signal = nextLoad();
  fill(main, loading("Loading the galleries…"));
  try {
    const [listed, openapi] = await Promise.all([
      json("galleries", { signal }),
      json("openapi.json", { signal }),
    ]);
    learnSchemas(openapi);
    takeListing(listed);
    show();
  } catch (error) {
    if (!signal.aborted) fill(main, failure("The galleries cannot be loaded", error, start));
  }
}

/** Reads the galleries again, and updates the view if one of these fields of its gallery has changed. */
async function refresh(fields) {
  if (!listing) return;
  const number = ++refreshes.started;
  // If the server is gone, the view's own call says so.
  const listed = await json("galleries").catch(() => null);
  if (!listed || !listing || number < refreshes.taken) return;
  refreshes.taken = number;
  const before = valuesOf(chosenGallery(), fields);
  takeListing(listed);
  // Showing the form for a new gallery again would clear it.
  if (valuesOf(chosenGallery(), fields) === before || route.current().view === "new") showHeader();
  else show();
  renewThumbnails();
}

const valuesOf = (gallery, fields) => JSON.stringify(gallery && fields.map((name) => gallery[name]));

function takeListing(listed) {
  listing = listed;
  for (const info of listed.galleries) {
    const known = galleries.get(info.name) ?? {};
    galleries.set(info.name, Object.assign(known, info, { mayWrite: listed.may_write }));
  }
}

function chosenGallery() {
  const asked = route.current().gallery ?? listing.default ?? listing.galleries[0]?.name;
  const name = new Map(Object.entries(listing.aliases)).get(asked) ?? asked;
  if (!listing.galleries.some((info) => info.name === name)) return null;
  return galleries.get(name);
}

function chosenSection() {
  const { view } = route.current();
  return SECTIONS.has(view) ? view : "search";
}

function show() {
  if (!listing) return;
  showHeader();
  const [gallery, section] = [chosenGallery(), chosenSection()];
  if (route.current().view === "new") {
    fill(main, galleryForm());
    return;
  }
  if (!gallery) {
    fill(main, noGallery(route.current().gallery));
    return;
  }
  const key = JSON.stringify([gallery.name, section, valuesOf(gallery, BUILT_ON)]);
  if (!views.has(key))
    views.set(
      key,
      SECTIONS.get(section).makeView(gallery, (fields = []) => refresh([...SHOWN, ...fields])),
    );
  const view = views.get(key);
  view.element.classList.toggle("no-pictures", !gallery.pictures);
  if (!view.element.isConnected) fill(main, view.element);
  view.update(route.current());
}

function showHeader() {
  const [gallery, section] = [chosenGallery(), chosenSection()];
  for (const name of SECTIONS.keys()) {
    const link = document.getElementById(`to-${name}`);
    link.href = route.link({ view: name === "search" ? null : name });
    link.ariaCurrent = name === section && route.current().view !== "new" ? "page" : null;
  }
  if (section === "search") document.getElementById("to-search").href = route.link(route.NO_QUERY);
  document.getElementById("to-docs").search = gallery ? new URLSearchParams({ gallery: gallery.name }) : "";
  create.hidden = !listing.has_root || !gallery;
  const names = listing.galleries.map(({ name }) => name);
  // Filling it anew would close a list that is open.
  if (String(names) !== String([...picker.options].map(({ value }) => value))) {
    fill(
      picker,
      names.map((name) => h("option", { value: name }, name)),
    );
  }
  picker.value = gallery?.name;
  picker.hidden = names.length < 2;
  forget.hidden = !storedKey();
  fill(facts);
  if (!gallery) return;
  const about = [counted(gallery.size, "item"), counted(gallery.dimension, "dimension"), gallery.metric];
  fill(facts, [picker.hidden && gallery.name, ...about].filter(Boolean).join(" · "));
  const query = route.current().id[0] ?? route.current().text;
  const subject = (section === "search" && query) || SECTIONS.get(section).title;
  document.title = `${subject} · ${gallery.name} · nearkin`;
}

function noGallery(asked) {
  const links = listing.galleries.map(({ name }) =>
    h("a", { href: `#${new URLSearchParams({ gallery: name })}` }, name),
  );
  const others = links.length > 0 && h("p.row", null, "It has:", links);
  const unready = listing.unavailable.find(({ name }) => name === (asked ?? listing.default ?? name));
  if (unready) {
    const problem = { message: unready.problem ?? "It is still loading." };
    return [failure(`The gallery “${unready.name}” is not ready`, problem, start), others];
  }
  if (asked) return notice(`This server has no gallery “${asked}”`, others);
  return galleryForm();
}

function galleryForm() {
  const onCreated = async (name) => {
    takeListing(await json("galleries"));
    switchGallery(name, null);
  };
  return createGalleryForm(listing, { onKey: start, onCreated });
}

/** Settings, filters and ids belong to one gallery, so they are cleared. */
function switchGallery(name, view) {
  const cleared = Object.fromEntries(Object.keys(route.current()).map((key) => [key, null]));
  route.go({ ...cleared, view, gallery: name });
}

function askForKey() {
  if (main.querySelector(":scope > form.key")) return;
  const problem = storedKey() && "The server did not accept that key.";
  nextLoad();
  storeKey(null);
  listing = null;
  picker.hidden = create.hidden = forget.hidden = true;
  fill(facts);
  const texts = { title: "This server needs an API key", advice: "A read-only key is enough.", problem };
  const onKey = (key) => {
    storeKey(key);
    start();
  };
  fill(main, keyForm(texts, onKey));
  main.querySelector("input").focus();
}

route.onChange(() => {
  show();
  refresh(SHOWN);
});
server.addEventListener("unauthorised", askForKey);
// The user may come back from writing to the gallery in another window.
addEventListener("focus", () => refresh([...SHOWN, "version"]));
picker.addEventListener("change", () => {
  const { view } = route.current();
  switchGallery(picker.value, SECTIONS.has(view) ? view : null);
});
create.addEventListener("click", () => route.go({ view: "new" }));
forget.addEventListener("click", () => {
  storeKey(null);
  location.reload();
});
// A file that misses its target would otherwise replace the page.
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
}
start();
