// Reading and writing the metadata field that holds the items' names.

/** @import { Gallery } from "./api.js" */
/** @typedef {string | number | boolean} FieldValue */
/** @typedef {{ value: FieldValue, count: number }} ValueCount */

import { json, send } from "./api.js";

/** Within the server's limits on the values of a filter and on the items of a write. */
const IDS_PER_REQUEST = 2000;
/** The server reads these as "no identity". tests/web compares them with `nearkin.core.UNKNOWN_LABELS`. */
const UNKNOWN_LABELS = new Set([
  ...["unknown", "unidentified", "unlabeled", "unlabelled", "new_individual", "new_whale"],
  ...["", "-1", "?", "-", "–", "—"],
]);

/** @param {FieldValue} value */
export const isUnknownLabel = (value) => UNKNOWN_LABELS.has(String(value).toLowerCase());

/**
 * Returns `identity` if any item has that field, else `label` if any has that one, else null.
 *
 * @param {Gallery} gallery
 * @param {AbortSignal} [signal]
 */
export async function findIdentityField(gallery, signal) {
  for (const field of ["identity", "label"]) {
    if (await isFieldInUse(gallery, field, signal)) return field;
  }
  return null;
}

/**
 * @param {Gallery} gallery
 * @param {string} field
 * @param {AbortSignal} [signal]
 */
async function isFieldInUse(gallery, field, signal) {
  const parameters = { filter: JSON.stringify({ [field]: { exists: true } }), limit: 1 };
  /** @type {{ count: number }} */
  const { count } = await json("items", { gallery, signal, parameters });
  return count > 0;
}

/**
 * Returns the current values of `field` among all of `ids`, the most frequent first.
 *
 * @param {Gallery} gallery
 * @param {string} field
 * @param {string[]} ids
 * @returns {Promise<ValueCount[]>}
 */
export async function countFieldValues(gallery, field, ids) {
  // `/facets` rejects a field that no item has had.
  if (!(await isFieldInUse(gallery, field))) return [];
  /** @type {Map<FieldValue, number>} */
  const totals = new Map();
  for (const chunk of splitIds(ids)) {
    /** @type {{ values: ValueCount[] }} */
    const { values } = await send("facets", { field, filter: { $id: { in: chunk } } }, { gallery });
    for (const { value, count } of values) totals.set(value, count + (totals.get(value) ?? 0));
  }
  return Array.from(totals, ([value, count]) => ({ value, count })).sort((a, b) => b.count - a.count);
}

/**
 * Sets `field` to `name` on those of `ids` that have no value or one of `replaceable`, and returns their number.
 * The server tests that condition within the write, so a name that another client has just given is kept.
 *
 * @param {Gallery} gallery
 * @param {string} field
 * @param {string[]} ids
 * @param {string} name
 * @param {FieldValue[]} replaceable
 */
export async function assignName(gallery, field, ids, name, replaceable) {
  /** @type {object[]} */
  const conditions = [{ [field]: { exists: false } }];
  if (replaceable.length) conditions.push({ [field]: { in: replaceable } });
  let namedCount = 0;
  for (const chunk of splitIds(ids)) {
    const body = { filter: { $id: { in: chunk }, or: conditions }, metadata: { [field]: name } };
    /** @type {{ count: number }} */
    const { count } = await send("items", body, { gallery, method: "PATCH" });
    namedCount += count;
  }
  return namedCount;
}

/** @param {string[]} ids */
export function* splitIds(ids) {
  for (let start = 0; start < ids.length; start += IDS_PER_REQUEST) {
    yield ids.slice(start, start + IDS_PER_REQUEST);
  }
}
