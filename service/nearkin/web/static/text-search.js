// The text box of a gallery whose model has a text encoder.

/** @import { Gallery } from "./api.js" */

import { h, setText } from "./dom.js";
import * as route from "./route.js";

/**
 * `text_search` is null if the build did not load the model. The model's name decides then.
 *
 * @param {Gallery} gallery
 */
export const supportsTextSearch = ({ text_search, model }) => text_search ?? /clip|siglip/i.test(model ?? "");

export function createTextSearchForm() {
  const input = h("input", {
    type: "search",
    required: true,
    pattern: ".*\\S.*",
    placeholder: "Describe what to find",
    "aria-label": "Description",
  });
  /** @param {SubmitEvent} event */
  const onsubmit = (event) => {
    event.preventDefault();
    route.go({ ...route.NO_QUERY, text: input.value.trim() });
  };
  return {
    element: h("form.row.text-search", { onsubmit }, input, h("button.primary", null, "Search by text")),
    /** @param {{ text?: string }} state */
    update: ({ text }) => setText(input, text),
  };
}
