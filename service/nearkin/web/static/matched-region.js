// The regions of the query and of a hit in which geometric verification matched local features.

/** @import { Gallery } from "./api.js" */
/** @typedef {[number, number, number, number]} Region Left, top, right and bottom, as fractions of the image. */
/** @typedef {{ inliers: number | null, region: Region | null, query_region: Region | null }} Explanation */

import { call } from "./api.js";
import { counted, h } from "./dom.js";

/** Unrelated images have up to this many inliers, and the server changes no distance for them. */
const CHANCE_INLIERS = 6;

/** @param {Explanation | undefined} explanation */
export const hasGeometricMatch = (explanation) => (explanation?.inliers ?? 0) > CHANCE_INLIERS;

/**
 * @param {Gallery} gallery
 * @param {string} id
 */
export async function fetchThumbnail(gallery, id) {
  const response = await call(`pictures/${encodeURIComponent(id)}`, { gallery, cache: "no-cache" });
  return response.blob();
}

/**
 * @param {Gallery} gallery
 * @param {{ id: string, explanation?: Explanation }} hit
 * @param {(() => Promise<Blob>) | null} fetchQueryImage Null if the query has several views.
 */
export function renderGeometricMatch(gallery, { id, explanation }, fetchQueryImage) {
  if (explanation?.inliers == null) return null;
  if (!hasGeometricMatch(explanation)) {
    const text = "No more local features agree with the query’s than would by chance.";
    return [h("h3", null, "No matched region"), h("p.quiet", null, text)];
  }
  return [
    h("h3", null, "Matched region"),
    h("p.quiet", null, `${counted(explanation.inliers, "local feature")} agree in appearance and position.`),
    h(
      "div.regions",
      null,
      fetchQueryImage && renderRegion("Query", fetchQueryImage(), explanation.query_region),
      renderRegion("This hit", fetchThumbnail(gallery, id), explanation.region),
    ),
  ];
}

/**
 * @param {string} caption
 * @param {Promise<Blob>} pendingImage
 * @param {Region | null} region
 */
function renderRegion(caption, pendingImage, region) {
  const [left, top, right, bottom] = region ?? [0, 0, 1, 1];
  const inset = [top, 1 - right, 1 - bottom, left].map((fraction) => `${100 * fraction}%`).join(" ");
  const image = h("img", { alt: `${caption}, with the matched region outlined` });
  const frame = h("div.region-frame", { hidden: true }, image, h("div.region", { style: { inset } }));
  const figure = h("figure", null, h("div", null, frame), h("figcaption.quiet", null, caption));
  pendingImage
    .then(async (blob) => {
      image.src = URL.createObjectURL(blob);
      await image.decode();
      frame.style.setProperty("--ratio", String(image.naturalWidth / image.naturalHeight));
      frame.hidden = false;
    })
    .catch(() => (figure.hidden = true))
    .finally(() => URL.revokeObjectURL(image.src));
  return figure;
}
