// The form that asks for an API key.

import { button, field, fill, h } from "./dom.js";
import { storeKey } from "./key.js";

/** `onKey` is called with the entered key. `problem` says what was wrong with the last one, if anything. */
export function keyForm({ title, advice, problem }, onKey) {
  const input = h("input", {
    type: "password",
    required: true,
    autocomplete: "current-password",
    pattern: "\\s*[!-~]+\\s*",
    title: "A key has only ASCII characters, and no spaces.",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    onKey(input.value.trim());
  };
  return h(
    "form.card.key",
    { onsubmit },
    h("h1", null, title),
    h("p.quiet", null, advice, " It is kept until this tab closes, and is never part of a link."),
    field("API key", input),
    problem && h("p.wrong", { role: "alert" }, problem),
    h("button.primary", null, "Continue"),
  );
}

/** Says that `purpose` needs a write key, and takes one. The stored key stays until the server accepts the new one. */
export function writeKeyPrompt(purpose, onAccepted) {
  const element = h("div");

  function showForm(problem) {
    const advice = "The link that nearkin serve prints has one, unless the server was given keys.";
    fill(element, keyForm({ title: "Enter a write key", advice, problem }, submitKey));
    element.querySelector("input").focus();
  }

  async function submitKey(key) {
    const problem = await findWriteKeyProblem(key).catch(() => "The server cannot be reached.");
    if (problem) return showForm(problem);
    storeKey(key);
    onAccepted();
  }

  const enter = button("Enter a key", () => showForm(null));
  return fill(element, h("p.row.quiet", null, `To ${purpose}, you need a write key.`, enter));
}

async function findWriteKeyProblem(key) {
  // `call` would treat a 401 as the loss of the stored key.
  const response = await fetch("galleries", { headers: { Authorization: `Bearer ${key}` } });
  if (!response.ok) return "The server did not accept that key.";
  return (await response.json()).may_write ? null : "That key can only read.";
}
