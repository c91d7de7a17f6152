// "Learn from these names": fits a whitening to the items' names, and shows its gain on held-out items.

/** @import { ApiError, Gallery, Progress } from "./api.js" */
/** @typedef {{ applied: boolean, map_before: number | null, map_after: number | null, reason: string }} FitResult */

import { runJob, send } from "./api.js";
import { button, fill, h, withCode } from "./dom.js";
import { findIdentityField } from "./identities.js";
import { perCent, signed } from "./scores.js";

const TOO_FEW_NAMES = "There is nothing to learn from yet. Name at least two clusters first.";

/**
 * @param {Gallery} gallery
 * @param {() => Promise<void>} onChange Called after the gallery's whitening may have changed.
 */
export function createFitPanel(gallery, onChange) {
  const description = h("p.quiet");
  const status = h("div", { role: "status" });
  const learnButton = button("Learn from these names", () => runAction(learnWhitening), "button.primary");
  const resetButton = button("Forget what was learned", () => runAction(resetWhitening));
  const element = h(
    "section.card.stack.fit",
    { "aria-label": "Learning" },
    h("div.spread", null, description, h("div.row", null, resetButton, learnButton)),
    status,
  );

  function update() {
    resetButton.hidden = !gallery.fitted_on;
    description.textContent = gallery.fitted_on
      ? `Search has learned from ${gallery.fitted_on}. Learn again after naming more items.`
      : "Names teach search which differences to ignore. What it learns is kept only if held-out items gain.";
  }

  async function learnWhitening() {
    const by = await findIdentityField(gallery);
    /** @type {{ values: unknown[] }} */
    const { values } = by ? await send("facets", { field: by, limit: 2 }, { gallery }) : { values: [] };
    if (values.length < 2) return h("p.note", null, TOO_FEW_NAMES);
    return renderResult(await runJob("fit", { by }, gallery, showProgress));
  }

  async function resetWhitening() {
    await runJob("fit", { reset: true }, gallery, showProgress);
    return h("p.done", null, "Search uses the raw vectors again. The names are unchanged.");
  }

  /** @param {() => Promise<HTMLElement>} action */
  async function runAction(action) {
    learnButton.disabled = resetButton.disabled = true;
    showProgress({ step: "Starting", done: 0, total: 0 });
    try {
      fill(status, await action());
    } catch (error) {
      fill(status, h("p.wrong", null, withCode(/** @type {ApiError} */ (error).message)));
    }
    await onChange();
    learnButton.disabled = resetButton.disabled = false;
  }

  /** @param {Progress} progress */
  function showProgress({ step, done, total }) {
    const bar = h("progress", { "aria-label": "Progress", ...(total > 0 && { max: total, value: done }) });
    fill(status, h("div.row", null, bar, h("span.quiet", null, `${step}…`)));
  }
  return { element, update };
}

/** @param {FitResult} result */
function renderResult({ applied, map_before: before, map_after: after, reason }) {
  if (before === null || after === null) return h("p.note", null, TOO_FEW_NAMES);
  return h(
    "div.headline",
    null,
    h("span.eyebrow", null, "mAP, without and with learning"),
    h(
      "p",
      null,
      h("span.quiet", null, `${perCent(before)} →`),
      h("b", null, perCent(after)),
      signed(after - before),
    ),
    h("span.quiet", null, applied ? `Applied: ${reason}.` : `Not applied: ${reason}. Search is unchanged.`),
  );
}
