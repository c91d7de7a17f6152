// Swagger UI over openapi.json. The document has examples from one gallery, and only for those who may search it,
// so it is fetched again when the key or the gallery changes. A key that the page was given works here too.

import { authorisation, storedKey, storeKey } from "./key.js";

document.documentElement.classList.toggle("dark-mode", matchMedia("(prefers-color-scheme: dark)").matches);

const chooser = document.querySelector("#gallery");

// Returns the names of the galleries, or null where the server wants a key, or another one.
async function galleryNames() {
  const response = await fetch("galleries", { headers: authorisation() });
  if (!response.ok) return null;
  const { galleries } = await response.json();
  return galleries.map((gallery) => gallery.name);
}

// Swagger UI keeps what was typed into its forms, so only a new start shows new examples.
function restartWith(key) {
  storeKey(key);
  location.reload();
}

const nearkinPlugin = () => ({
  statePlugins: {
    auth: {
      wrapActions: {
        authorizeWithPersistOption: () => (given) => restartWith(Object.values(given)[0]?.value?.trim()),
        logoutWithPersistOption: () => () => restartWith(null),
      },
    },
    spec: {
      wrapSelectors: {
        allowTryItOutFor: (_, system) => (state, path, method) =>
          !system.specSelectors.specJson().getIn(["paths", path, method, "x-unavailable"]),
      },
    },
  },
});

const names = await galleryNames();
const asked = new URLSearchParams(location.search).get("gallery");
const gallery = names?.includes(asked) ? asked : names?.[0];

chooser.append(...(names ?? []).map((name) => new Option(name, name, false, name === gallery)));
chooser.addEventListener("change", () => {
  location.search = new URLSearchParams({ gallery: chooser.value });
});
if (gallery) document.querySelector("#back").hash = new URLSearchParams({ gallery });
document.querySelector("#chooser").hidden = !gallery;
document.querySelector("#needs-key").hidden = names !== null;

const ui = window.SwaggerUIBundle({
  url: gallery ? `openapi.json?${new URLSearchParams({ gallery })}` : "openapi.json",
  dom_id: "#docs",
  deepLinking: true,
  tryItOutEnabled: true,
  displayRequestDuration: true,
  validatorUrl: null,
  plugins: [nearkinPlugin],
  requestInterceptor(request) {
    if (request.loadSpec) Object.assign(request.headers, authorisation());
    return request;
  },
  onComplete() {
    if (storedKey()) ui.preauthorizeApiKey("bearer", storedKey());
  },
});
