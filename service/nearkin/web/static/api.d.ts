/** An entry of `GET /galleries`. main.js updates it in place, and adds `mayWrite`. */
export interface Gallery {
  name: string;
  size: number;
  model: string | null;
  read_only: string | null;
  text_search: boolean | null;
  fitted_on: string | null;
  mayWrite: boolean;
}
export interface Item {
  id: string;
  metadata: Record<string, unknown> | null;
}
export interface Progress {
  step: string;
  done: number;
  total: number;
}
/** `status` is undefined if the server did not respond. */
export type ApiError = Error & { status?: number };
type Options = RequestInit & { gallery?: Gallery; parameters?: Record<string, string | number> };

export function call(path: string, options?: Options): Promise<Response>;
export function json<Reply>(path: string, options?: Options): Promise<Reply>;
export function send<Reply>(path: string, body: object, options?: Options): Promise<Reply>;
export function runJob<Result>(
  path: string,
  body: object,
  gallery: Gallery,
  onProgress: (progress: Progress) => void,
): Promise<Result>;
