// One cluster or one set of duplicates as a row of pictures, with what a write key can do to it.

import { findItem, send } from "./api.js";
import { askConfirmation } from "./confirmation.js";
import { button, counted, fill, h } from "./dom.js";
import { fileSize } from "./files.js";
import { assignName, countFieldValues, isUnknownLabel, splitIds } from "./identities.js";
import { grid, searchTile, textOf, tile } from "./tiles.js";

const FIRST_SHOWN = 14;
const MORE_SHOWN = 140;
const NAMES_SHOWN = 5;

/** `field` is the metadata field that holds the gallery's identities. */
export function clusterRow({ gallery, mayChange, field, onWrite }, ids, number) {
  const title = `Cluster ${number}`;
  const names = h("span.names");
  const tiles = someTiles(title, ids, (id) => searchTile(gallery, id, {}));
  const input = h("input", {
    required: true,
    placeholder: "A name",
    "aria-label": `Name of cluster ${number}`,
  });
  const submit = h("button", null, "Name");
  const form = h("form.row", { onsubmit }, input, submit);
  const { status, attempt } = writer(form, onWrite);
  showNames();

  async function showNames() {
    // The row does without them if they cannot be had.
    const values = await countFieldValues(gallery, field, ids).catch(() => []);
    const chip = ({ value, count }) =>
      h(
        "span.id",
        null,
        h("bdi", null, textOf(value)),
        count < ids.length && h("small.quiet", null, ` ×${count}`),
      );
    const hiddenCount = values.length - NAMES_SHOWN;
    fill(
      names,
      values.slice(0, NAMES_SHOWN).map(chip),
      hiddenCount > 0 && h("span.quiet", null, `${hiddenCount} more`),
    );
  }

  async function onsubmit(event) {
    event.preventDefault();
    await attempt(() => giveName(input.value.trim()));
    // The form was inert meanwhile, and lost the focus.
    if (document.activeElement === document.body) submit.focus({ preventScroll: true });
    showNames();
  }

  async function giveName(name) {
    if (isUnknownLabel(name)) throw new Error(`“${name}” means that an item has no name. Choose another.`);
    const present = await countFieldValues(gallery, field, ids);
    const others = present.filter(({ value }) => value !== name && !isUnknownLabel(value));
    const answer = others.length ? await askToReplace(name, others) : "Replace";
    if (!answer) return null;
    const replaceable = present.filter((entry) => answer === "Replace" || !others.includes(entry));
    const count = await assignName(
      gallery,
      field,
      ids,
      name,
      replaceable.map(({ value }) => value),
    );
    const rest =
      count < ids.length ? ` ${counted(ids.length - count, "item is", "items are")} unchanged.` : "";
    return `Set “${field}” to “${name}” on ${counted(count, "item")}.${rest}`;
  }

  function askToReplace(name, others) {
    const namedCount = others.reduce((sum, { count }) => sum + count, 0);
    const listed = others.slice(0, NAMES_SHOWN).map(({ value, count }) => `“${textOf(value)}” on ${count}`);
    if (others.length > NAMES_SHOWN) listed.push(counted(others.length - NAMES_SHOWN, "other"));
    const detail = `Of its ${counted(ids.length, "item")}, some have a name already: ${listed.join(", ")}.`;
    const answers = namedCount < ids.length ? ["Name only the rest", "Replace"] : ["Replace"];
    return askConfirmation(submit, `Replace the names in this cluster with “${name}”?`, detail, answers);
  }

  return row([heading(title, ids), names], [status, mayChange && form], tiles);
}

export function duplicatesRow({ gallery, mayChange, files, onWrite }, ids, number) {
  const title = `Set ${number}`;
  const actions = h("div.row");
  const { status, attempt } = writer(actions, onWrite);
  const tiles = h("div");
  const element = row(heading(title, ids), [status, actions], tiles);
  const copies = counted(ids.length - 1, "copy", "copies");
  const linkTo = (id) => withDetails(searchTile(gallery, id, {}));
  const deleteButton = button(`Delete ${copies}`, confirm);
  let kept = ids[0];

  function withDetails(element) {
    const { id } = element.dataset;
    const file = files.get(id);
    const facts = file && [`${file.width} × ${file.height}`, file.bytes > 0 && fileSize(file.bytes)];
    const description = facts?.filter(Boolean).join(" · ");
    element.append(
      h("span.details", null, h("bdi.id", null, id), description && h("span.quiet", null, description)),
    );
    element.ariaDescription = description;
    return element;
  }

  function choiceOf(id) {
    const onclick = () => {
      kept = id;
      for (const one of tiles.querySelectorAll(".tile")) one.ariaPressed = String(one.dataset.id === kept);
    };
    const attributes = { onclick, "aria-pressed": String(id === kept), "aria-label": `Keep ${id}` };
    return withDetails(tile(gallery, id, {}, attributes));
  }

  async function confirm() {
    if (await askConfirmation(deleteButton, `Delete ${copies} for good?`, `${kept} is kept.`, ["Delete"])) {
      attempt(remove);
    }
  }

  async function remove() {
    const keeper = kept;
    // Someone else may have settled this set the other way round.
    if (!(await findItem(gallery, keeper))) {
      throw new Error(`${keeper} is no longer in the gallery, so nothing was deleted.`);
    }
    const others = ids.filter((id) => id !== keeper);
    let count = 0;
    for (const chunk of splitIds(others)) {
      count += (await send("items/delete", { ids: chunk, missing_ok: true }, { gallery })).count;
    }
    fill(actions);
    element.querySelector("h3").replaceWith(heading(title, [keeper]));
    fill(tiles, someTiles(title, [keeper], linkTo));
    return `Deleted ${counted(count, "copy", "copies")}.`;
  }

  fill(tiles, someTiles(title, ids, mayChange ? choiceOf : linkTo));
  element.classList.add("copies");
  if (mayChange) fill(actions, h("span.quiet", null, "Choose the one to keep."), deleteButton);
  return element;
}

const heading = (title, ids) =>
  h("h3", null, title, h("span.quiet", null, ` · ${counted(ids.length, "item")}`));

const row = (about, actions, tiles) =>
  h("li", null, h("header.spread", null, h("div.row", null, about), h("div.row", null, actions)), tiles);

/** At most `count` ids from all along the list. Its start alone would hide what else a group has mixed in. */
function sampleOf(ids, count) {
  if (ids.length <= count) return ids;
  return Array.from({ length: count }, (_, at) => ids[Math.floor((at * ids.length) / count)]);
}

/** Some tiles of a group, and a button for more. */
function someTiles(title, ids, tileOf) {
  const element = h("div.some-tiles");
  function show(count) {
    const rest = ids.length - count;
    const more = rest > 0 && button(`${rest.toLocaleString("en")} more`, () => show(count + MORE_SHOWN));
    return fill(element, grid(title, sampleOf(ids, count).map(tileOf), "ul.grid"), more);
  }
  return show(FIRST_SHOWN);
}

/** `attempt` runs a write with `controls` locked, and shows in `status` its text or its error. */
function writer(controls, onWrite) {
  const status = h("span.id", { role: "status" });
  async function attempt(write) {
    controls.inert = true;
    try {
      const text = await write();
      fill(status, text && h("span.done", null, text));
    } catch (error) {
      fill(status, h("span.wrong", null, error.message));
    }
    controls.inert = false;
    onWrite();
  }
  return { status, attempt };
}
