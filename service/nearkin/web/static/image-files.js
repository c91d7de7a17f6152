// Turning dropped or chosen files and directories into items, with the ids that `nearkin build` would give them.

/** @typedef {{ id: string, file: File }} ImageFile */

/**
 * Call this during the drop event, since the browser empties `dataTransfer` afterwards.
 *
 * @param {DataTransfer} dataTransfer
 * @returns {Promise<ImageFile[]>}
 */
export async function listDroppedFiles(dataTransfer) {
  const sources = [...dataTransfer.items].flatMap(
    (item) => item.webkitGetAsEntry() ?? item.getAsFile() ?? [],
  );
  const [first] = sources;
  const isOneDirectory = sources.length === 1 && !(first instanceof File) && first?.isDirectory;
  const prefixLength = isOneDirectory ? first.fullPath.length + 1 : 1;
  /** @type {ImageFile[]} */
  const images = [];
  for (const source of sources) {
    if (source instanceof File) {
      images.push({ id: source.name, file: source });
      continue;
    }
    for await (const entry of walkEntry(source)) {
      const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
      images.push({ id: entry.fullPath.slice(prefixLength), file });
    }
  }
  return sortVisibleFiles(images);
}

/** @param {File[]} files From a file input, which may have chosen a directory. */
export const listChosenFiles = (files) =>
  sortVisibleFiles(
    files.map((file) => ({ id: file.webkitRelativePath.replace(/^[^/]*\//, "") || file.name, file })),
  );

/**
 * Returns the metadata that an id implies: its subdirectory as `label`.
 *
 * @param {string} id
 */
export const deriveMetadata = (id) => (id.includes("/") ? { label: id.slice(0, id.lastIndexOf("/")) } : null);

/**
 * @param {File} file
 * @returns {Promise<string>}
 */
export function readBase64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result).split(",")[1] ?? "");
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

/** @param {ImageFile[]} images */
const sortVisibleFiles = (images) =>
  images
    .filter(({ id }) => !/(^|\/)\./.test(id))
    .sort((a, b) => a.id.localeCompare(b.id, "en", { numeric: true }));

/**
 * @param {FileSystemEntry} entry
 * @returns {AsyncGenerator<FileSystemFileEntry>}
 */
async function* walkEntry(entry) {
  if (entry.isFile) {
    yield /** @type {FileSystemFileEntry} */ (entry);
    return;
  }
  const reader = /** @type {FileSystemDirectoryEntry} */ (entry).createReader();
  // Chromium returns at most 100 entries a call.
  while (true) {
    /** @type {FileSystemEntry[]} */
    const children = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!children.length) return;
    for (const child of children) yield* walkEntry(child);
  }
}
