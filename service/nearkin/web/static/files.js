// Files that the user drops or chooses.

import { h } from "./dom.js";

/** A dropped folder arrives as a file that cannot be read. */
const folders = new WeakSet();

/** Calls `take` with the files that are dropped on `element`, unless a part of it has taken them. */
export function takesDrops(element, take) {
  const listen = (type, listener) =>
    element.addEventListener(type, (event) => {
      if (event.dataTransfer.types.includes("Files")) listener(event);
    });
  listen("dragover", (event) => {
    element.classList.toggle("dropping", !event.defaultPrevented);
    event.preventDefault();
  });
  listen("dragleave", () => element.classList.remove("dropping"));
  listen("drop", (event) => {
    element.classList.remove("dropping");
    if (event.defaultPrevented) return;
    event.preventDefault();
    const files = filesOf(event.dataTransfer);
    if (files.length) take(files, event.dataTransfer);
  });
  return element;
}

function filesOf(dataTransfer) {
  const items = [...dataTransfer.items].filter(({ kind }) => kind === "file");
  return items.map((item) => {
    const file = item.getAsFile();
    if (item.webkitGetAsEntry()?.isDirectory) folders.add(file);
    return file;
  });
}

/** A label that opens the file chooser. Its input is out of sight, and still takes the keyboard. */
export function filePicker(tag, content, take, attributes) {
  const onchange = ({ target }) => {
    const files = [...target.files];
    target.value = "";
    if (files.length) take(files);
  };
  return h(`${tag}.picker`, null, h("input.unseen", { type: "file", onchange, ...attributes }), content);
}

export const isFolder = (file) => folders.has(file);

/** Throws if a file cannot be uploaded, which `fetch` would report as a failure of the network. */
export async function checkReadable(file) {
  if (isFolder(file)) {
    throw new Error(`“${file.name}” is a folder. Drop the files that are in it, or a zip file of it.`);
  }
  // Of a file that was saved again, Chromium reads nothing, and Firefox would upload it with its old length.
  const size = await presentSize(file).catch(() => null);
  if (size === file.size) return;
  const why = "The browser reads it only if you choose it again.";
  const message = `“${file.name}” was changed or moved after you chose it. ${why}`;
  throw Object.assign(new Error(message), { changedFile: file });
}

async function presentSize(file) {
  let size = 0;
  await file.stream().pipeTo(new WritableStream({ write: (chunk) => void (size += chunk.length) }));
  return size;
}

/** Such as `12.5 MB`. */
export function fileSize(bytes) {
  const units = ["bytes", "kB", "MB", "GB"];
  const power = units.findLastIndex((_, at) => at === 0 || bytes >= 1000 ** at);
  const amount = (bytes / 1000 ** power).toLocaleString("en", { maximumSignificantDigits: 3 });
  return `${amount} ${units[power]}`;
}
