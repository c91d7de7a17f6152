// The form that creates a gallery of images.

/** @import { ApiError } from "./api.js" */

import { send } from "./api.js";
import { choice, field, fill, h, notice, withCode } from "./dom.js";
import { writeKeyPrompt } from "./signin.js";

const NAME_RULE =
  "Up to 64 ASCII letters, digits, dots, dashes and underscores, starting with a letter or digit.";

/**
 * @param {{ galleries: unknown[], has_root: boolean, may_write: boolean, models: string[] }} listing
 * @param {{ onKey: () => unknown, onCreated: (name: string) => unknown }} callbacks
 */
export function createGalleryForm(listing, { onKey, onCreated }) {
  if (!listing.has_root) {
    const hint = "Start it with `nearkin serve --root DIR` to create them here.";
    return notice("This server has no directory for new galleries", h("p", null, withCode(hint)));
  }
  const heading = [
    h("h1", null, listing.galleries.length ? "New gallery" : "Create your first gallery"),
    h("p.quiet", null, "Choose a name and a model. Then drop your photos, and search them."),
  ];
  if (!listing.may_write) {
    return h("section.card.new-gallery", null, heading, writeKeyPrompt("create a gallery", onKey));
  }

  const nameInput = h("input", {
    required: true,
    value: listing.galleries.length ? "" : "photos",
    pattern: "[A-Za-z0-9][\\w.\\-]{0,63}",
    title: NAME_RULE,
    autocapitalize: "none",
    spellcheck: "false",
  });
  const modelMenu = choice(
    listing.models.map((model) => [model, model]),
    null,
  );
  const submitButton = h("button.primary", null, "Create gallery");
  const status = h("div", { role: "status" });

  /** @param {SubmitEvent} event */
  async function createGallery(event) {
    event.preventDefault();
    const name = nameInput.value;
    submitButton.disabled = true;
    const bar = h("progress", { "aria-label": "Progress" });
    fill(status, bar, h("p.quiet", null, "Loading the model. Its first use may download it."));
    try {
      await send(`galleries/${name}`, { model: modelMenu.value }, { method: "PUT" });
      await onCreated(name);
    } catch (error) {
      fill(status, h("p.wrong.id", { role: "alert" }, withCode(/** @type {ApiError} */ (error).message)));
    }
    submitButton.disabled = false;
  }

  return h(
    "form.card.new-gallery",
    { onsubmit: createGallery },
    heading,
    field("Name", nameInput),
    field("Model", modelMenu),
    h("small.quiet", null, "DINOv2 suits search by photo. With SigLIP or CLIP, you can also search by text."),
    submitButton,
    status,
  );
}
