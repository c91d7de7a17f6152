// Adding image files to a gallery, in batches and with progress.

/** @import { ApiError, Gallery, Item } from "./api.js" */
/** @import { ImageFile } from "./image-files.js" */

import { json, send } from "./api.js";
import { askConfirmation } from "./confirmation.js";
import { button, counted, fill, h, withCode } from "./dom.js";
import { filePicker, fileSize, takesDrops } from "./files.js";
import { deriveMetadata, listChosenFiles, listDroppedFiles, readBase64 } from "./image-files.js";

const MAX_BATCH_FILES = 8;
const MAX_BATCH_BYTES = 16 << 20;
/** The server's limit. A larger file is rejected without being read. */
const MAX_IMAGE_BYTES = 32 << 20;
const MAX_LISTED_REJECTIONS = 100;

/** The files of one upload, by outcome. */
class Upload {
  /** @type {(ImageFile & { mayReplace?: boolean })[]} */
  pending = [];
  /** @type {ImageFile[]} Not sent, because the gallery has an item with the same id. */
  conflicts = [];
  /** @type {{ id: string, reason: string }[]} */
  rejections = [];
  addedCount = 0;
  isRunning = false;
  isStopRequested = false;

  /** @param {Gallery} gallery */
  constructor(gallery) {
    this.gallery = gallery;
  }

  get processedCount() {
    return this.addedCount + this.conflicts.length + this.rejections.length;
  }

  /** @param {ImageFile[]} images */
  enqueueFiles(images) {
    for (const image of images) {
      const reason = getRejectionReason(image.file);
      if (reason) this.rejections.push({ id: image.id, reason });
      else this.pending.push(image);
    }
  }

  enqueueConflicts() {
    for (const image of this.conflicts.splice(0)) this.pending.push({ ...image, mayReplace: true });
  }

  async sendNextBatch() {
    const ids = new Set();
    let byteCount = 0;
    for (const { id, file } of this.pending) {
      byteCount += file.size;
      if (ids.size === MAX_BATCH_FILES || ids.has(id) || (ids.size && byteCount > MAX_BATCH_BYTES)) break;
      ids.add(id);
    }
    await this.#sendFirstFiles(ids.size);
  }

  /**
   * A write is atomic, so one invalid file fails its batch. The batch is then sent file by file.
   *
   * @param {number} fileCount
   */
  async #sendFirstFiles(fileCount) {
    const batch = this.pending.slice(0, fileCount);
    try {
      await this.#putFiles(batch);
    } catch (error) {
      const { status, message } = /** @type {ApiError} */ (error);
      if (status !== 422 && !(error instanceof DOMException)) throw error;
      if (fileCount > 1) {
        for (let index = 0; index < fileCount; index++) await this.#sendFirstFiles(1);
        return;
      }
      for (const { id } of batch)
        this.rejections.push({ id, reason: message.replace(/^item 0 \(.*?\): /, "") });
    }
    this.pending.splice(0, fileCount);
  }

  /** @param {Upload["pending"]} batch */
  async #putFiles(batch) {
    const { gallery } = this;
    const filter = JSON.stringify({ $id: { in: batch.map(({ id }) => id) } });
    /** @type {{ items: Item[] }} */
    const existing = await json("items", { gallery, parameters: { filter } });
    const metadataById = new Map(existing.items.map(({ id, metadata }) => [id, metadata]));
    const conflicts = batch.filter(({ id, mayReplace }) => metadataById.has(id) && !mayReplace);
    const items = [];
    for (const { id, file } of batch.filter((image) => !conflicts.includes(image))) {
      items.push({ id, image: await readBase64(file), metadata: metadataById.get(id) ?? deriveMetadata(id) });
    }
    if (items.length) await send("items", { items }, { gallery, method: "PUT" });
    this.addedCount += items.length;
    this.conflicts.push(...conflicts);
  }
}

/** @param {File} file */
function getRejectionReason({ type, size }) {
  if (type && !type.startsWith("image/")) return "it is not an image";
  if (size > MAX_IMAGE_BYTES) return `it has ${fileSize(size)}; the limit is ${fileSize(MAX_IMAGE_BYTES)}`;
  return null;
}

/**
 * @param {Gallery} gallery
 * @param {() => unknown} onChange Called when an upload ends or stops.
 */
export function createImageUploader(gallery, onChange) {
  let upload = new Upload(gallery);
  const status = h("div.upload-status", { role: "status" });
  const progressText = h("span");
  const progressBar = h("progress", { "aria-label": "Upload progress" });
  /** @param {File[]} files */
  const addChosenFiles = (files) => addFiles(listChosenFiles(files));
  const dropZone = h(
    "div.drop",
    null,
    h("b", null, "Drop photos or a directory to add them"),
    h("span.quiet", null, "A photo in a subdirectory gets that subdirectory as its label."),
    h(
      "div.row",
      null,
      filePicker("label.button", "Choose photos", addChosenFiles, {
        accept: "image/*,.heic,.heif",
        multiple: true,
      }),
      filePicker("label.button", "Choose a directory", addChosenFiles, { webkitdirectory: true }),
    ),
  );
  takesDrops(dropZone, (_, dataTransfer) => addDroppedFiles(dataTransfer));
  addEventListener("beforeunload", (event) => upload.isRunning && event.preventDefault());

  /** @param {DataTransfer} dataTransfer */
  async function addDroppedFiles(dataTransfer) {
    try {
      addFiles(await listDroppedFiles(dataTransfer));
    } catch (error) {
      const { message } = /** @type {Error} */ (error);
      status.append(h("p.wrong", null, `The dropped files cannot be read: ${message}`));
    }
  }

  /** @param {ImageFile[]} images */
  function addFiles(images) {
    if (!upload.isRunning) upload = new Upload(gallery);
    upload.enqueueFiles(images);
    if (!upload.isRunning) runUpload();
  }

  async function runUpload() {
    Object.assign(upload, { isRunning: true, isStopRequested: false });
    const stopButton = button("Stop", () => (upload.isStopRequested = stopButton.disabled = true));
    fill(status, h("div.row", null, progressText, progressBar, stopButton));
    let errorMessage = "";
    try {
      while (upload.pending.length && !upload.isStopRequested) {
        const totalCount = upload.processedCount + upload.pending.length;
        progressText.textContent = `${upload.processedCount.toLocaleString("en")} of ${counted(totalCount, "file")}`;
        Object.assign(progressBar, { max: totalCount, value: upload.processedCount });
        await upload.sendNextBatch();
      }
    } catch (error) {
      errorMessage = /** @type {ApiError} */ (error).message;
    }
    upload.isRunning = false;
    showSummary(errorMessage);
    onChange();
  }

  /** @param {string} errorMessage */
  function showSummary(errorMessage) {
    const { addedCount, pending, conflicts, rejections } = upload;
    const replaceButton = button("Replace…", async () => {
      const question = `Replace ${counted(conflicts.length, "photo")} in the gallery?`;
      if (!(await askConfirmation(replaceButton, question, "Their metadata is kept.", ["Replace"]))) return;
      upload.enqueueConflicts();
      runUpload();
    });
    const conflictText = counted(
      conflicts.length,
      "photo was skipped: its id is",
      "photos were skipped: their ids are",
    );
    const pendingText = counted(pending.length, "file has", "files have");
    fill(
      status,
      h(addedCount ? "p.done" : "p", null, `Added ${counted(addedCount, "photo")}.`),
      errorMessage !== "" && h("p.wrong.id", { role: "alert" }, withCode(errorMessage)),
      pending.length > 0 && h("p.row", null, `${pendingText} not been sent.`, button("Resume", runUpload)),
      conflicts.length > 0 && h("p.row", null, `${conflictText} already in the gallery.`, replaceButton),
      rejections.length > 0 && renderRejections(rejections),
    );
  }
  return { dropZone, status, addDroppedFiles };
}

/** @param {Upload["rejections"]} rejections */
function renderRejections(rejections) {
  const entries = rejections
    .slice(0, MAX_LISTED_REJECTIONS)
    .map(({ id, reason }) => h("li.id", null, h("b", null, id), `: ${reason}`));
  return h(
    "details",
    { open: rejections.length <= 3 },
    h("summary.wrong", null, `${counted(rejections.length, "file was", "files were")} rejected`),
    h("ul.quiet", null, entries),
  );
}
