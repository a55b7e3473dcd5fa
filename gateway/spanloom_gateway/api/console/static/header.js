// The bar at the top: the views, and who is signed in.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { capital } from "./format.js";
import { TABS, showKeys } from "./keys.js";
import { rightsOf } from "./rights.js";
import { href } from "./route.js";
import { signOut } from "./sign-in.js";
import { toggleTheme } from "./theme.js";

export class Header {
  #tabs = h("nav", { class: "grow", "aria-label": "Views" });
  #region = h("span", { class: "muted" });
  #actions = h("div", { class: "row actions" });
  #grants;

  constructor({ actor, grants }) {
    this.#grants = grants;
    const roles = grants.map(({ role, tenant }) => (tenant ? `${role} of ${tenant}` : role));
    this.element = h(
      "header",
      { class: "row" },
      h(
        "div",
        { class: "brand" },
        h("img", { src: "console/icon.svg", alt: "" }),
        h("b", {}, "Spanloom"),
        this.#region,
      ),
      this.#tabs,
      this.#actions,
      h("span", { class: "muted who" }, [...new Set([actor, ...roles])].join(" · ")),
      h("button", { class: "keys", onclick: showKeys }, "Keys"),
      h("button", { onclick: toggleTheme }, "Theme"),
      h("button", { onclick: () => signOut() }, "Sign out"),
    );
    get("region").then(({ region }) => {
      patch(this.#region, region);
      document.title = `${region} · Spanloom`;
    });
  }

  show({ view, at, tenant, cluster, node }) {
    const { maySubmit, mayDrain } = rightsOf({ grants: this.#grants }, { at });
    patch(
      this.#actions,
      maySubmit && h("a", { class: "button", href: href("submit", { tenant }) }, "Submit"),
      mayDrain && h("a", { class: "button", href: href("drain", { cluster, names: node }) }, "Drain"),
    );
    const activeTab = view === "job" || view === "runs" ? "jobs" : view;
    const tab = (name) =>
      h("a", { href: href(name), "aria-current": name === activeTab ? "page" : undefined }, capital(name));
    patch(this.#tabs, TABS.map(tab));
  }
}
