// The Evaluate section: files and settings in, a report out.

import { evaluate } from "./api.js";
import { button, card, disclosure, failure, fill, h, notice, onlyLatest } from "./dom.js";
import { isFolder, takesDrops } from "./files.js";
import { reportView } from "./report.js";
import { propertyField, propertyOf, schemaOf, valueOf } from "./schemas.js";
import { rerankOf, settingsForm } from "./settings.js";
import { ROLES, uploadList } from "./uploads.js";

const SCHEMA = "EvaluateOptions";
/** The options that have no field of their own. */
const SET_BY_PAGE = ["rerank", "per_query"];

const optionNames = () =>
  Object.keys(schemaOf(SCHEMA).properties).filter((name) => !SET_BY_PAGE.includes(name));

/** `id_column` is "Id column". */
const titleOf = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");

export function evaluateView(gallery, refreshGalleries) {
  const next = onlyLatest();
  const uploads = uploadList((start) => {
    showForm();
    submit.focus();
    if (start) run();
  });
  const controls = evaluateControls(gallery, showForm);
  const submit = h("button.primary");
  const outdated = h("p.note", { role: "status", hidden: true });
  const outcome = h("div", null, idle());
  /** What the report on the page was made from: `files`, `options` as JSON, and the gallery's `version`. */
  let reported = null;

  function showForm() {
    fill(submit, uploads.files().length ? "Evaluate" : "Evaluate with the gallery’s own labels");
    controls.show({ hasRanking: uploads.has("ranking") });
    const change = reported && changeSince(reported);
    outdated.hidden = !change;
    fill(outdated, change && `${change} since this report was made. Evaluate again to renew it.`);
  }

  function changeSince({ files, options, version }) {
    const now = uploads.files();
    if (now.length !== files.length || now.some((file) => !files.includes(file)))
      return "The files have changed";
    if (options !== JSON.stringify(controls.options())) return "The settings have changed";
    if (version && version !== gallery.version) return "The gallery has changed";
    return null;
  }

  async function run() {
    const signal = next();
    const progress = progressView(cancel);
    // A drop leaves the focus in a field, which has then not yet told of what was typed.
    submit.focus();
    reported = null;
    showForm();
    fill(outcome, progress.element);
    try {
      const [files, options] = [uploads.byRole(), controls.options()];
      const report = await evaluate(gallery, files, options, progress.show, signal);
      reported = {
        files: Object.values(files),
        options: JSON.stringify(options),
        version: report.gallery?.version,
      };
      fill(outcome, reportView(gallery, report));
      outcome.querySelector("h2").focus({ preventScroll: true });
      await refreshGalleries();
      showForm();
    } catch (error) {
      if (!signal.aborted) showFailure(error);
    }
  }

  function cancel() {
    next();
    fill(
      outcome,
      notice("Cancelled", h("p", null, "The evaluation was stopped. Your files and settings are kept.")),
    );
    submit.focus();
  }

  function showFailure({ message, changedFile }) {
    if (optionNames().some((name) => message.includes(`\`options.${name}\``))) controls.open();
    const suspects = changedFile
      ? [changedFile]
      : uploads.files().filter((file) => message.includes(file.name));
    const again = suspects.filter((file) => !isFolder(file)).map(uploads.chooseAgain);
    fill(outcome, card(failure("The evaluation failed", { message: withFieldNames(message) }, null, again)));
  }

  function update() {
    showForm();
    if (reported) refreshGalleries().then(showForm);
  }

  const onsubmit = (event) => {
    event.preventDefault();
    run();
  };
  const about =
    "Each query ranks the whole gallery, plain and re-ranked, and both are scored against ground truth.";
  const intro = h(
    "div",
    null,
    h("h1", null, "Measure what re-ranking gains"),
    h("p.quiet", null, about),
    uploads.list,
  );
  controls.row.append(submit);
  const form = h(
    "form.card.stack",
    { onsubmit, novalidate: true },
    h("div.start", null, intro, uploads.zone),
    controls.element,
  );
  const view = h("div.view.stack", null, form, outdated, outcome);
  return { element: takesDrops(view, (files) => uploads.add(files)), update };
}

/** The re-ranking settings, and a field for each option of `/evaluate`. */
function evaluateControls(gallery, onChange) {
  let values = {};
  let reranks = true;
  const change = (changes) => {
    Object.assign(values, changes);
    onChange();
  };
  const settings = settingsForm(gallery, { searching: false }, change);
  // The request takes any text as its protocol, and only the report lists them.
  const described = (name) => propertyOf(name === "protocol" ? "Report" : SCHEMA, name);
  const fieldFor = (name) =>
    propertyField(titleOf(name), described(name), (text) => change({ [name]: text }));
  const fields = new Map(optionNames().map((name) => [name, fieldFor(name)]));
  const elements = [...fields.values()].map(({ element }) => element);
  const more = disclosure("More", settings.advanced, h("div.fields", null, elements));
  const reset = button("Reset", () => {
    values = {};
    onChange();
  });
  const row = h("div.fields", null, fields.get("protocol").element, settings.element, more.toggle, reset);

  function show({ hasRanking }) {
    // A ranking is scored as it stands, and identification does not re-rank.
    reranks = !hasRanking && values.protocol !== "open_set";
    settings.element.hidden = settings.advanced.hidden = !reranks;
    settings.show(values);
    for (const [name, field] of fields) field.show(values[name], propertyOf(SCHEMA, name).default);
    reset.disabled = !Object.values(values).some(Boolean);
  }

  function options() {
    const given = optionNames().filter((name) => values[name]);
    const pairs = given.map((name) => [name, valueOf(propertyOf(SCHEMA, name), values[name])]);
    return { ...Object.fromEntries(pairs), rerank: reranks ? rerankOf(values) : null, per_query: true };
  }
  return { element: h("div.controls", null, row, more.panel), row, show, options, open: more.open };
}

/** The server's messages name the fields of the request. These are the page's titles for them. */
function withFieldNames(message) {
  const options = optionNames().map((name) => [`options.${name}`, titleOf(name)]);
  const titles = new Map([...Object.entries(ROLES), ...options]);
  return message.replace(/`([\w.]+)`(=?)/g, (whole, path, equals) => {
    if (!titles.has(path)) return whole;
    return `“${titles.get(path)}”${equals && " = "}`;
  });
}

function progressView(cancel) {
  const step = h("p", null, "Sending the request…");
  const bar = h("progress", { "aria-label": "Progress" });
  function show(progress) {
    if (!progress?.total) {
      fill(step, `${progress?.step ?? "Starting"}…`);
      bar.removeAttribute("value");
      return;
    }
    fill(
      step,
      `${progress.step}: ${progress.done.toLocaleString("en")} of ${progress.total.toLocaleString("en")}`,
    );
    Object.assign(bar, { max: progress.total, value: progress.done });
  }
  return { element: card(h("div.notice", { role: "status" }, step, bar, button("Cancel", cancel))), show };
}

function idle() {
  const text = "A gallery with labels in its metadata or names, such as the bundled sample, needs no file.";
  return notice("No evaluation yet", h("p", null, text));
}
