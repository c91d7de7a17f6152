// A browser drops a click if its target is replaced between press and release. That happens when the press
// itself focuses the window and so starts a refresh. Replies are therefore delayed until the release.

/** On a touch screen, the click is dispatched in a later task than `pointerup`. */
const CLICK_DELAY_MILLISECONDS = 50;

/** @type {PromiseWithResolvers<void> | null} */
let activePress = null;
let released = Promise.resolve();

addEventListener("pointerdown", ({ button, target }) => {
  // A <select> or a context menu may consume the release, so only presses on these elements count.
  if (button !== 0 || !(target instanceof Element) || !target.closest("a, button, .pick")) return;
  activePress ??= Promise.withResolvers();
  released = activePress.promise;
});

for (const type of ["pointerup", "pointercancel", "contextmenu", "blur"]) {
  addEventListener(type, () => {
    if (activePress) setTimeout(activePress.resolve, CLICK_DELAY_MILLISECONDS);
    activePress = null;
  });
}

/** Resolves once no click is in progress. */
export const waitForPointerRelease = () => released;
