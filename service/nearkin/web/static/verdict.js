// Who a query shows, in a gallery whose items have identities: a name, or "unknown".

import { send } from "./api.js";
import { choice, field, fill, h } from "./dom.js";
import { findIdentityField } from "./identities.js";
import * as route from "./route.js";
import { textOf } from "./tiles.js";
import { decimal } from "./why.js";

const CANDIDATES = 3;
const RATES = [
  ["0.001", "0.1%"],
  ["0.01", "1%"],
  ["0.1", "10%"],
  ["0.3", "30%"],
];
const DEFAULT_RATE = "0.01";

/** `show` gives the verdict on a query, unless no item of the gallery has an identity. */
export function verdictView(gallery) {
  const onchange = () => route.go({ false_alarm_rate: rate.value }, { replace: true });
  const rate = choice(RATES, null, { onchange });
  const hint = "The share of impostors, who are not enrolled, that may be given a name.";
  const body = h("div");
  const attributes = { "aria-label": "Identity", hidden: true };
  const rateField = field("False alarms", rate, { title: hint });
  const element = h("section.card.verdict", attributes, body, rateField);

  function clear() {
    element.hidden = true;
    element.ariaBusy = null;
    delete element.dataset.known;
    fill(body, heading(h("span.quiet", null, "Identifying…")));
  }

  async function show(state, query, signal) {
    rate.value = state.false_alarm_rate;
    rate.value ||= DEFAULT_RATE;
    element.ariaBusy = "true";
    try {
      const by = await findIdentityField(gallery, signal);
      if (!by) {
        clear();
        return;
      }
      element.hidden = false;
      const request = { ...query, by, k: CANDIDATES, false_alarm_rate: Number(rate.value) };
      const reply = await send("identify", request, { gallery, signal });
      const isClass = Boolean(reply.labels_are_classes) && reply.candidates.length > 0;
      element.dataset.known = isClass || reply.identity !== null;
      rateField.hidden = isClass;
      fill(body, isClass ? closestClass(reply) : verdict(reply));
    } catch (error) {
      if (signal.aborted) return;
      element.hidden = false;
      delete element.dataset.known;
      fill(body, heading("No verdict"), h("p.quiet", null, error.message));
    }
    element.ariaBusy = null;
  }
  return { element, show, clear };
}

const heading = (name, kind = "Identity") =>
  h("div", null, h("span.eyebrow", null, kind), h("h2.id", null, name));

function candidateList(candidates) {
  const scores = candidates.map((candidate) =>
    h("li", null, h("span.id", null, textOf(candidate.identity)), h("b", null, decimal(candidate.score))),
  );
  return h("ol.candidates", { "aria-label": "Candidates and their scores" }, scores);
}

function verdict(reply) {
  const { identity, candidates, note } = reply;
  return [
    heading(identity === null ? "unknown" : textOf(identity)),
    h("p.quiet.id", null, reason(reply), note && h("small", null, `${note}.`)),
    candidateList(candidates),
  ];
}

/** The scores only rank the classes, so they are left out. */
function closestClass({ candidates }) {
  const [first, ...others] = candidates.map(({ identity }) => textOf(identity));
  const text = "This gallery’s labels are classes, not individuals, so every query gets the closest one.";
  return [
    heading(first, "Closest class"),
    h("p.quiet.id", null, text, others.length > 0 && ` Next: ${others.join(", ")}.`),
  ];
}

function reason({ identity, confidence, candidates: [best], threshold }) {
  if (threshold === null || !best) return "The gallery has too few identities to tell an impostor from them.";
  const bar = `the threshold of ${decimal(threshold)}`;
  if (identity === null) return `The closest is ${textOf(best.identity)}, but it scores below ${bar}.`;
  return `It scores above ${bar}. Confidence: ${Math.floor(100 * confidence)}%.`;
}
