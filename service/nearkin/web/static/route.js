// What the page shows is named in the URL's fragment, which browsers do not send to the server.

/** A query can have several of these, so their values are lists. */
const LISTS = ["id", "picture"];
const listeners = [];

export function current() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const lists = LISTS.map((name) => [name, parameters.getAll(name).filter(Boolean)]);
  return Object.fromEntries([...parameters, ...lists]);
}

/** A link to the present state with these changes. Null removes a name. */
export function link(changes) {
  const parameters = new URLSearchParams();
  for (const [name, values] of Object.entries({ ...current(), ...changes })) {
    for (const value of [values].flat()) {
      if (value != null && value !== "") parameters.append(name, value);
    }
  }
  return `#${parameters}`;
}

/** Shows another state. With `replace`, the Back button passes over this change. */
export function go(changes, { replace = false } = {}) {
  if (replace) record(changes);
  else history.pushState(null, "", link(changes));
  for (const listener of listeners) listener();
}

/** Puts into the address what the page already shows. */
export function record(changes) {
  history.replaceState(null, "", link(changes));
}

export function onChange(listener) {
  listeners.push(listener);
  // Unlike `hashchange`, this also fires for a link to the present address.
  addEventListener("popstate", listener);
}

export const NO_QUERY = { view: null, id: null, picture: null, text: null, box: null, hit: null };

/** A link to the search for one id, or for a list of them. */
export const searchLink = (id) => link({ ...NO_QUERY, id });
