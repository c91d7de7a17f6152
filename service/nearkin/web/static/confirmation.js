// The question before a change that cannot be undone.

import { button, h } from "./dom.js";

const GAP_PIXELS = 12;

/**
 * Opens a modal dialog above or below `trigger`, and never over it, so that a repeated tap hits the backdrop.
 *
 * @param {HTMLElement} trigger The control that asked for the change.
 * @param {string} question
 * @param {string} detail
 * @param {string[]} answers The buttons besides Cancel. The last one is marked as destructive.
 * @returns {Promise<string>} The chosen answer, or "" if the user cancelled.
 */
export function askConfirmation(trigger, question, detail, answers) {
  const { top, bottom, left } = trigger.getBoundingClientRect();
  const isBelow = innerHeight - bottom > top;
  const offset = (isBelow ? bottom : innerHeight - top) + GAP_PIXELS;
  const style = {
    [isBelow ? "top" : "bottom"]: `${offset}px`,
    "--left": `${left}px`,
    "max-height": `${innerHeight - offset - GAP_PIXELS}px`,
  };
  const cancel = () => dialog.close("");
  const cancelButton = button("Cancel", cancel);
  const answerButtons = answers.map((answer) =>
    button(answer, () => dialog.close(answer), answer === answers.at(-1) ? "button.danger" : "button"),
  );
  cancelButton.autofocus = true;
  /** @type {HTMLDialogElement} */
  const dialog = h(
    "dialog.card.confirmation",
    { style, "aria-label": question },
    h("h2.id", null, question),
    h("p.quiet.id", null, detail),
    h("div.row", null, cancelButton, answerButtons),
  );
  document.body.append(dialog);
  dialog.showModal();
  addEventListener("popstate", cancel);
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      removeEventListener("popstate", cancel);
      dialog.remove();
      resolve(dialog.returnValue);
    });
  });
}
