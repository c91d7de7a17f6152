// The server's OpenAPI schemas, and form fields that are made from their properties.

import { choice, field, fill, h, setText } from "./dom.js";

let schemas = {};

export function learnSchemas(openapi) {
  schemas = openapi.components.schemas;
  // The schema of a form's JSON field is inline, and has no entry of its own.
  schemas.EvaluateOptions = schemas.Body_evaluate.properties.options;
}

export const schemaOf = (name) => schemas[name];

/** A property's `title`, `description`, `type` and limits in one object, also where it may be null. */
export function propertyOf(schema, name) {
  const property = schemaOf(schema).properties[name];
  const declared = property.anyOf?.find(({ type }) => type !== "null");
  return { ...declared, ...property };
}

/** The JSON value of a field's text. What does not fit the type goes as it is, for the server to name. */
export function valueOf({ type }, text) {
  if (type === "boolean" && ["true", "false"].includes(text)) return text === "true";
  if (["integer", "number"].includes(type) && Number.isFinite(Number(text))) return Number(text);
  // An empty field means the default, so the empty text is typed as in a shell.
  if (text === "''") return "";
  return text;
}

/**
 * A field for a property. `change` gets its new text, or null where it is left to its default.
 * `show` takes the text, the default, and the reason if the field cannot be changed.
 */
export function propertyField(title, property, change) {
  const { element, control, show } = controlFor(title, property, change);
  const hint = (property.description ?? "").replaceAll("`", "");
  return {
    element,
    show(text, fallback, whyFixed) {
      control.disabled = Boolean(whyFixed);
      element.title = [hint, whyFixed].filter(Boolean).join(" ");
      show(text, fallback);
    },
  };
}

function controlFor(title, property, change) {
  if (property.enum) return menu(title, property, change);
  if (property.type === "boolean") return tickBox(title, change);
  const isShare = property.type === "number" && property.minimum === 0 && property.maximum === 1;
  if (isShare) return slider(title, change);
  return textBox(title, property, change);
}

function menu(title, property, change) {
  const automatic = h("option", { value: "" }, "Automatic");
  const options = property.enum.map((name) => [name, name]);
  const control = choice(options, null, { onchange: () => change(control.value || null) });
  const show = (text, fallback) => {
    if (fallback == null) control.prepend(automatic);
    else automatic.remove();
    control.value = text ?? fallback ?? "";
  };
  return { element: field(title, control), control, show };
}

function tickBox(title, change) {
  const control = h("input", { type: "checkbox", onchange: () => change(String(control.checked)) });
  const show = (text, fallback) => (control.checked = (text ?? String(fallback)) === "true");
  return { element: h("label.check", null, control, title), control, show };
}

function slider(title, change) {
  const reading = h("b");
  const control = h("input", {
    type: "range",
    min: 0,
    max: 1,
    step: 0.01,
    "aria-label": title,
    oninput: () => fill(reading, control.value),
    onchange: () => change(control.value),
  });
  const show = (text, fallback) => {
    control.value = text ?? fallback ?? 0;
    fill(reading, String(text ?? fallback ?? "auto"));
  };
  return { element: field([`${title} `, reading], control), control, show };
}

/** A number out of range is passed on too: the server's refusal then replaces results that no longer apply. */
function textBox(title, { type, minimum: min, maximum: max }, change) {
  const step = { integer: 1, number: "any" }[type];
  const attributes = step ? { type: "number", min, max, step } : { type: "text", size: 12 };
  const control = h("input", { ...attributes, onchange: () => change(control.value || null) });
  const show = (text, fallback) => {
    control.placeholder = fallback ?? "auto";
    setText(control, text);
  };
  return { element: field(title, control), control, show };
}
