// The API key. It lasts as long as the tab, and the page never puts it into a link.

const NAME = "nearkin-key";

export const storedKey = () => sessionStorage.getItem(NAME);

export function storeKey(key) {
  if (key) sessionStorage.setItem(NAME, key);
  else sessionStorage.removeItem(NAME);
}

export const authorisation = () => (storedKey() ? { Authorization: `Bearer ${storedKey()}` } : {});

/** Moves the key of the link that `nearkin serve` prints from the URL's fragment into storage. */
function takeKeyFromLink() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  if (!parameters.has("key")) return false;
  storeKey(parameters.get("key"));
  parameters.delete("key");
  history.replaceState(null, "", `#${parameters}`);
  return true;
}

takeKeyFromLink();
// In a tab that already shows the page, that link changes only the fragment.
addEventListener("popstate", () => takeKeyFromLink() && location.reload());
