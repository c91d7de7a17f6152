// Calls to the server. Paths are relative, so the page also works under a proxy's prefix.

import { checkReadable, fileSize } from "./files.js";
import { authorisation } from "./key.js";
import { waitForPointerRelease } from "./pointer.js";

/** Fires `unauthorised` when a call needs another key. */
export const server = new EventTarget();

/** Gives the response, or throws an error for the user to read. A refusal's error has its `status`. */
export async function call(path, { gallery, parameters, headers, ...options } = {}) {
  const url = new URL(path, document.baseURI);
  for (const [name, value] of Object.entries({ gallery: gallery?.name, ...parameters })) {
    if (value != null) url.searchParams.set(name, value);
  }
  let response;
  try {
    response = await fetch(url, { ...options, headers: { ...headers, ...authorisation() } });
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new Error("The server cannot be reached. Check that it is running.");
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  if (response.status === 401) server.dispatchEvent(new Event("unauthorised"));
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function json(path, options) {
  const response = await call(path, options);
  const reply = await response.json();
  await waitForPointerRelease();
  options?.signal?.throwIfAborted();
  return reply;
}

/** Sends `body` as JSON, and gives the reply. */
export function send(path, body, options) {
  const headers = { "Content-Type": "application/json" };
  return json(path, { method: "POST", headers, body: JSON.stringify(body), ...options });
}

/** Sends files and texts as a form, and gives the response. Empty fields are left out. */
export async function upload(path, fields, options) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) {
    if (value instanceof File) await checkReadable(value);
    if (value) body.set(name, value);
  }
  try {
    return await call(path, { method: "POST", body, ...options });
  } catch (error) {
    if (error.status === 413) error.message = withFileSizes(error.message);
    throw error;
  }
}

const withFileSizes = (message) =>
  message.replace(/(\d+(?:,\d{3}){2,})( bytes|(?=, so send less))/g, (_, digits) =>
    fileSize(Number(digits.replaceAll(",", ""))),
  );

/** The id and metadata of an item, or null if there is none. */
export async function findItem(gallery, id, signal) {
  const { items } = await json("items", {
    gallery,
    signal,
    parameters: { filter: JSON.stringify({ $id: id }) },
  });
  return items[0] ?? null;
}

/** Runs an evaluation, and gives its report. `onProgress` gets null once the server has the files. */
export async function evaluate(gallery, files, options, onProgress, signal) {
  const fields = { ...files, options: JSON.stringify(options) };
  const headers = { Accept: "application/x-ndjson" };
  const response = await upload("evaluate", fields, { gallery, signal, headers });
  onProgress(null);
  return readJobResult(response, onProgress);
}

/** Sends `body` to the route of a long job, and returns the job's result. */
export async function runJob(path, body, gallery, onProgress) {
  const headers = { "Content-Type": "application/json", Accept: "application/x-ndjson" };
  const response = await call(path, { method: "POST", headers, body: JSON.stringify(body), gallery });
  return readJobResult(response, onProgress);
}

async function readJobResult(response, onProgress) {
  for await (const line of linesOf(response)) {
    const { progress, result, error } = JSON.parse(line);
    if (error) throw new Error(error.message);
    if (result) return result;
    onProgress(progress);
  }
  throw new Error("The connection to the server was lost before the job ended. It may have stopped.");
}

/** The whole lines of a response as they come, until it ends or breaks off. */
async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    yield* lines;
  }
}
