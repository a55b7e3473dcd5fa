// The dialog that shows an action's price, and takes the action only once that price has been seen.

import { h, patch } from "./dom.js";
import { sentence } from "./format.js";

const TYPING_MS = 300;

/**
 * Opens the dialog. `quote(value)` resolves to `content`, and to `stops`, which says who would be stopped.
 * `act(value)` does it. `field` has the `label`, `value` and `min` of a whole number to ask for.
 */
export function confirmAction({ title, lead, verb, isGrave, field, quote, act }) {
  const body = h("div", { class: "column", "aria-live": "polite" });
  const alert = h("p", { role: "alert" });
  const go = h("button", { class: isGrave ? "primary grave" : "primary" }, verb);
  const input =
    field &&
    h("input", { type: "number", required: "", value: field.value, min: field.min, oninput: retype });
  const back = h("button", { type: "button", onclick: () => dialog.close() }, "Go back");
  const dialog = h(
    "dialog",
    { class: "card confirm", "aria-label": title },
    h(
      "form",
      { class: "column", onsubmit: submit },
      h("h1", {}, title),
      lead && h("p", { class: "muted" }, lead),
      field && h("label", { class: "field" }, field.label, input),
      body,
      alert,
      h("div", { class: "row buttons" }, back, go),
    ),
  );
  let turn = 0; // an answer from an earlier turn is for a value that has been typed over
  let stops = null;

  function forget() {
    go.disabled = true;
    patch(alert);
    patch(body, h("p", { class: "muted" }, "Working out the price…"));
    return ++turn;
  }

  function retype() {
    const mine = forget();
    setTimeout(() => mine === turn && attempt(mine, showPrice), TYPING_MS);
  }

  async function showPrice(mine) {
    if (input && !input.checkValidity()) throw new Error(input.validationMessage);
    const price = await quote(input?.valueAsNumber);
    if (mine !== turn) return;
    stops = JSON.stringify(price.stops);
    patch(body, price.content);
    go.disabled = false;
  }

  function submit(event) {
    event.preventDefault();
    go.disabled = true;
    patch(alert);
    attempt(turn, async (mine) => {
      const seen = stops;
      await showPrice(mine); // the dialog may have been open for long
      if (mine !== turn) return;
      if (stops !== seen) return patch(alert, "The price has changed. Look at it again before you go on.");
      go.disabled = true;
      await act(input?.valueAsNumber).finally(() => (go.disabled = false));
      dialog.close();
    });
  }

  async function attempt(mine, step) {
    try {
      await step(mine);
    } catch (error) {
      if (mine !== turn) return;
      if (go.disabled) patch(body);
      patch(alert, sentence(error.message));
    }
  }

  const close = () => dialog.close();
  addEventListener("routechange", close);
  dialog.addEventListener("keydown", (event) => event.stopPropagation()); // no shortcuts behind it
  dialog.addEventListener("close", () => {
    turn++;
    removeEventListener("routechange", close);
    dialog.remove();
  });
  document.body.append(dialog);
  dialog.showModal();
  (input ?? back).focus();
  attempt(forget(), showPrice);
}
