// The controls of a search: its re-ranking, the number of hits, the filter and the grouping.

import { button, choice, disclosure, field, h, setText } from "./dom.js";
import { settingsForm } from "./settings.js";

const COUNTS = ["10", "20", "40", "100"];
const DEFAULT_COUNT = "20";
const ADVANCED = ["filter", "group_by", "exact"];
/** How many hits geometric verification checks, which is also the server's default for an image. */
export const VERIFIED_HITS = 200;

/** Only an item or a single picture has local features to compare. */
const canVerify = (gallery, { id, picture }) =>
  Boolean(gallery.local_features) && (picture.length ? picture.length === 1 : id.length > 0);

/** Whether a search is verified geometrically. By default, only one by picture is. */
export function isVerified(gallery, state) {
  if (!canVerify(gallery, state)) return false;
  return state.geometric ? state.geometric !== "0" : state.picture.length > 0 && state.method !== "none";
}

const countOf = (state) => (COUNTS.includes(state.k) ? state.k : DEFAULT_COUNT);

/** The fields of a search request that a link's state gives, apart from the query and the re-ranking. */
export function optionsOf(state) {
  const options = { k: Number(countOf(state)), exact: Boolean(state.exact), group_by: state.group_by };
  try {
    return { ...options, filter: JSON.parse(state.filter ?? "null") };
  } catch {
    const examples = '{"label": "coat"} or {"camera": {"ne": 3}}';
    throw new Error(`The filter ${state.filter} is not JSON. Write it as ${examples}.`);
  }
}

/** `change` gets the values that changed, as text or null, and is expected to lead to `show`. */
export function searchControls(gallery, change) {
  const settings = settingsForm(gallery, { searching: true }, change);
  const sends = (name) => (event) => change({ [name]: event.target.value });
  const counts = COUNTS.map((k) => [k, k]);
  const count = choice(counts, null, { onchange: sends("k") });
  const example = '{"label": {"ne": "coat"}}';
  const filter = h("input.code", { placeholder: example, spellcheck: "false", onchange: sends("filter") });
  const group = h("input", { placeholder: "A metadata field", onchange: sends("group_by") });
  const exact = h("input", { type: "checkbox", onchange: () => change({ exact: exact.checked ? 1 : null }) });
  const verify = h("input", {
    type: "checkbox",
    onchange: () => change({ geometric: verify.checked ? VERIFIED_HITS : 0 }),
  });
  const verifyHint = `Promote those of the first ${VERIFIED_HITS} hits whose local features match the query’s.`;
  const verifyField = h("label.check", { title: verifyHint }, verify, "Verify geometry");
  const others = [
    field("Filter", filter),
    field("One hit for each", group),
    h("label.check", null, exact, "Exact scan"),
  ];
  const more = disclosure("More", settings.advanced, h("div.fields", null, others));
  const names = [...settings.names, ...ADVANCED, "k", "false_alarm_rate"];
  const reset = button("Reset", () => change(Object.fromEntries(names.map((name) => [name, null]))));
  const row = h("div.fields", null, settings.element, field("Hits", count), verifyField, more.toggle, reset);

  function show(state) {
    const usesAdvanced = settings.show(state);
    count.value = countOf(state);
    setText(filter, state.filter);
    setText(group, state.group_by);
    exact.checked = Boolean(state.exact);
    verifyField.hidden = !canVerify(gallery, state);
    verify.checked = isVerified(gallery, state);
    reset.disabled = !names.some((name) => state[name]);
    if (usesAdvanced || ADVANCED.some((name) => state[name])) more.open();
  }
  return { element: h("div.controls", null, row, more.panel), show };
}
