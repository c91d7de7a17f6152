// The Search section: the gallery to browse or, once the link names a query, its results.

import { findItem, send, upload } from "./api.js";
import { browseView } from "./browse.js";
import { button, card, failure, fill, h, loading, notice, onlyLatest } from "./dom.js";
import { takesDrops } from "./files.js";
import { createImageUploader } from "./image-upload.js";
import { fetchThumbnail } from "./matched-region.js";
import { isVerified, optionsOf, searchControls, VERIFIED_HITS } from "./options.js";
import { boxOf, embed, fileOf, preview, remember } from "./pictures.js";
import { queryHeader } from "./query.js";
import { results } from "./results.js";
import * as route from "./route.js";
import { methodOf, plainOrder, rerankOf } from "./settings.js";
import { identityOf } from "./tiles.js";
import { verdictView } from "./verdict.js";

/** How far past the hits that are shown both lists reach. */
const FURTHER = 100;

/** By gallery. The first image changes `gallery.pictures`, so an upload outlives the view that started it. */
const uploaders = new WeakMap();

export function searchView(gallery, refreshGalleries) {
  if (!uploaders.has(gallery)) {
    uploaders.set(
      gallery,
      createImageUploader(gallery, () => refreshGalleries(["version"])),
    );
  }
  const uploader = gallery.model ? uploaders.get(gallery) : null;
  const takePictures = (files) => route.go({ ...route.NO_QUERY, picture: files.map(remember) });
  const browsing = browseView(gallery, takePictures, uploader, refreshGalleries);
  const searching = queryView(gallery);
  const element = h("div.view");
  if (gallery.model) {
    // An empty gallery has nothing to search, so a drop anywhere adds to it.
    takesDrops(element, (files, dataTransfer) =>
      gallery.size || !gallery.mayWrite ? takePictures(files) : uploader.addDroppedFiles(dataTransfer),
    );
    addEventListener("paste", ({ clipboardData: { files } }) => {
      if (element.isConnected && files.length) takePictures([...files]);
    });
  }

  function update(state) {
    if (!state.picture.every(fileOf)) {
      const advice = "Drop it here again. To pass on a search by picture, use its Copy link button.";
      const back = button("New search", () => route.go(route.NO_QUERY));
      fill(element, card(notice("This link does not hold its picture", h("p", null, advice), back)));
      return;
    }
    const view = state.id.length || state.picture.length || state.text ? searching : browsing;
    if (view.element.parentNode !== element) fill(element, view.element);
    view.update(state);
  }
  return { element, update };
}

function queryView(gallery) {
  const next = onlyLatest();
  const controls = searchControls(gallery, (changes) => route.go(changes, { replace: true }));
  const head = h("section.card.query");
  const verdict = verdictView(gallery);
  const outcome = h("div");
  const status = h("p.unseen", { role: "status" });
  let subject = null;
  let header = null;

  async function run(state) {
    const signal = next();
    outcome.ariaBusy = "true";
    if (!outcome.querySelector(".results")) {
      fill(outcome, card(loading(state.picture.length ? "Embedding…" : "Searching…")));
    }
    try {
      const options = optionsOf(state);
      const { geometric, ...method } = rerankOf(state);
      // Under `group_by`, the server defaults to the plain order, which the left side already shows.
      if (options.group_by) method.method ??= gallery.rerank.method;
      const verified = isVerified(gallery, state);
      const query = await queryOf(gallery, state, signal);
      const body = { ...options, k: options.k + FURTHER };
      const rerank = gallery.local_features
        ? { ...method, geometric: verified ? (geometric ?? VERIFIED_HITS) : 0 }
        : method;
      const rerankedBody = { ...body, rerank, explain: true };
      const [plain, reranked, item] = await Promise.all([
        send("search", { ...query, ...body, rerank: plainOrder() }, { gallery, signal }),
        verified && state.picture.length
          ? searchByImage(gallery, state, rerankedBody, signal)
          : send("search", { ...query, ...rerankedBody }, { gallery, signal }),
        query.id && findItem(gallery, query.id, signal),
      ]);
      const about = {
        k: options.k,
        groupBy: options.group_by,
        method: methodOf(gallery, method),
        verified,
        queryIdentity: identityOf(item?.metadata),
        isText: "text" in query,
        fetchQueryImage: getQueryImageLoader(gallery, state),
      };
      fill(outcome, results(gallery, plain.hits, reranked.hits, about));
      fill(status, `${Math.min(plain.hits.length, options.k)} hits`);
      if ("text" in query) verdict.clear();
      else verdict.show(state, { ...query, filter: options.filter }, signal);
    } catch (error) {
      if (signal.aborted) return;
      verdict.clear();
      fill(outcome, card(failure("The search failed", error, () => route.go({}, { replace: true }))));
    }
    outcome.ariaBusy = null;
  }

  function update(linkState) {
    // As on the server, the plain order is the default for a text.
    const state = linkState.text ? { ...plainOrder(), ...linkState } : linkState;
    const named = JSON.stringify([state.id, state.picture, state.text]);
    if (named !== subject) {
      subject = named;
      header = queryHeader(gallery, state);
      fill(head, header.picture, h("div.about", null, header.details, controls.element));
      fill(outcome);
      verdict.clear();
      scrollTo(0, 0);
      header.title.focus({ preventScroll: true });
    }
    header.show(state);
    controls.show(state);
    run(state);
  }
  return { element: h("div.stack", null, head, verdict.element, outcome, status), update };
}

/** Geometric verification needs the image itself, and not only its vector. */
async function searchByImage(gallery, state, options, signal) {
  const fields = {
    image: fileOf(state.picture[0]),
    box: boxOf(state)?.join(),
    options: JSON.stringify(options),
  };
  const response = await upload("search/image", fields, { gallery, signal });
  return response.json();
}

/** A function that fetches the query's image, as cropped. Null unless the query has exactly one view. */
function getQueryImageLoader(gallery, state) {
  if (state.picture.length === 1) {
    return async () => (await preview(fileOf(state.picture[0]), { box: boxOf(state), side: 384 })).blob;
  }
  return state.id.length === 1 ? () => fetchThumbnail(gallery, state.id[0]) : null;
}

/** The fields of a request that give its query. */
async function queryOf(gallery, state, signal) {
  const { id: ids, picture: pictures, text } = state;
  if (!pictures.length && !ids.length) return { text };
  if (!pictures.length) return ids.length === 1 ? { id: ids[0] } : { ids };
  const vectors = [];
  for (const file of pictures.map(fileOf)) {
    try {
      vectors.push(await embed(gallery, file, boxOf(state), signal));
    } catch (error) {
      if (error.status) error.message = `“${file.name}”: ${error.message}`;
      throw error;
    }
  }
  return vectors.length === 1 ? { vector: vectors[0] } : { vectors };
}
