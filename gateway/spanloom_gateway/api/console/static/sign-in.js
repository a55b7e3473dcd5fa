// Gets a token: from the link that `spanloom up` prints, or else from the reader.

import { apiEvents, get, token } from "./api.js";
import { h, patch } from "./dom.js";
import { sentence } from "./format.js";

const NOTICE_KEY = "spanloom.notice";

/** Resolves, with the caller's identity, once the gateway has taken a token. */
export async function signIn() {
  takeLinkedToken();
  addEventListener("hashchange", () => takeLinkedToken() && location.reload());
  const form = new Form(sessionStorage.getItem(NOTICE_KEY));
  sessionStorage.removeItem(NOTICE_KEY);
  for (;;) {
    if (!token.get()) token.set(await form.ask());
    try {
      if (!/^[!-~]+$/.test(token.get())) throw new Error("a token is one word of printable ASCII");
      const identity = await get("identity");
      form.element.remove();
      apiEvents.addEventListener("refused", (event) => signOut(event.detail));
      return identity;
    } catch (error) {
      token.forget();
      form.showError(error.message);
    }
  }
}

/** Forgets the token, and reloads the page to clear what was shown. */
export function signOut(notice = "") {
  token.forget();
  sessionStorage.setItem(NOTICE_KEY, notice);
  location.reload();
}

function takeLinkedToken() {
  const linked = new URLSearchParams(location.hash.slice(1)).get("token");
  if (linked) {
    token.set(linked);
    history.replaceState(null, "", "#/");
  }
  return Boolean(linked);
}

class Form {
  #field = h("input", { type: "password", autocomplete: "current-password", required: "" });
  #file = h("input", { type: "file", hidden: "" });
  #alert = h("p", { role: "alert" });
  element = h(
    "form",
    { class: "card sign-in" },
    h("div", { class: "brand" }, h("img", { src: "console/icon.svg", alt: "" }), h("h1", {}, "Spanloom")),
    h(
      "p",
      { class: "muted" },
      ["Open the link that ", h("code", {}, "spanloom up"), " printed, or paste a token. "],
      "It is kept only until this tab closes.",
    ),
    h("label", {}, "Token", this.#field),
    this.#alert,
    h("button", { class: "primary" }, "Sign in"),
    h("button", { type: "button", onclick: () => this.#file.click() }, "Choose a token file…"),
    this.#file,
  );

  constructor(notice) {
    if (notice) this.showError(notice);
  }

  showError(text) {
    patch(this.#alert, sentence(text));
  }

  ask() {
    document.body.append(this.element);
    this.element.reset();
    this.#field.focus();
    return new Promise((resolve) => {
      this.#file.onchange = async () => resolve((await this.#file.files[0].text()).trim());
      this.element.onsubmit = (event) => {
        event.preventDefault();
        resolve(this.#field.value.trim());
      };
    });
  }
}
