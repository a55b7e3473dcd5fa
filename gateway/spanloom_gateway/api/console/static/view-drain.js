// Drains nodes and puts them back in service, and lists those that are drained.

import { get, send } from "./api.js";
import { confirmAction } from "./confirm.js";
import { h, patch } from "./dom.js";
import { count } from "./format.js";
import { pageOf } from "./paging.js";
import { card, empty, jobLink, table } from "./parts.js";
import { quotePrice } from "./price.js";
import { rights, whyNot } from "./rights.js";
import { adjust, current } from "./route.js";

const SCOPES = { nodes: "Some nodes", domain: "A domain", all: "The whole cluster" };
const HINTS = { nodes: ["Nodes", "a000 a017"], domain: ["Domain, from the widest level", "b0/r3"] };

export class DrainView {
  #cluster = h("select", { onchange: () => adjust({ cluster: this.#cluster.value, names: "", page: "" }) });
  #scope = h(
    "select",
    { onchange: () => adjust({ scope: this.#scope.value, names: "" }) },
    Object.entries(SCOPES).map(([value, label]) => h("option", { value }, label)),
  );
  #names = h("input", { required: "", oninput: () => adjust({ names: this.#names.value }, "names") });
  #namesLabel = h("span", {});
  #namesField = h("label", { class: "field whole" }, this.#namesLabel, this.#names);
  #form = h(
    "form",
    { class: "card fields", onsubmit: (event) => this.#ask(event) },
    h("label", { class: "field" }, "Cluster", this.#cluster),
    h("label", { class: "field" }, "Scope", this.#scope),
    this.#namesField,
    h(
      "div",
      { class: "row whole buttons" },
      h("button", { class: "primary", value: "drain" }, "Drain…"),
      h("button", { value: "undrain" }, "Undrain…"),
    ),
  );
  #drained = h("div", { class: "column" });
  element = h("div", { class: "column page narrow" }, h("h1", {}, "Drain nodes"), this.#form, this.#drained);

  async show(route, _, signal) {
    const { mayDrain } = await rights(route, signal);
    this.#form.hidden = !mayDrain;
    if (!mayDrain) return patch(this.#drained, empty(whyNot(route, "drain nodes")));
    const names = (await get("region", {}, signal)).clusters.map(({ name }) => name);
    const cluster = names.includes(current().cluster) ? current().cluster : names[0];
    const scope = Object.hasOwn(SCOPES, current().scope) ? current().scope : "nodes";
    patch(
      this.#cluster,
      names.map((name) => h("option", {}, name)),
    );
    [this.#cluster.value, this.#scope.value] = [cluster, scope];
    this.#names.value = current().names ?? "";
    this.#namesField.hidden = this.#names.disabled = scope === "all";
    [this.#namesLabel.textContent, this.#names.placeholder] = HINTS[scope] ?? ["", ""];
    patch(this.#drained, drainedCards(await get(pathOf(cluster), {}, signal)));
  }

  #ask(event) {
    event.preventDefault();
    const [cluster, scope, text] = [this.#cluster.value, this.#scope.value, this.#names.value];
    // An empty list is sent as it is, and refused: leaving it out would mean the whole cluster.
    const names = text
      .trim()
      .split(scope === "nodes" ? /[\s,]+/ : "/")
      .filter(Boolean);
    const what = { nodes: count(names.length, "node"), domain: text, all: "every node" }[scope];
    askToDrain(cluster, what, event.submitter.value === "drain", scope === "all" ? {} : { [scope]: names });
  }
}

const pathOf = (cluster) => `clusters/${encodeURIComponent(cluster)}/drain`;

function askToDrain(cluster, what, drained, selection) {
  const [verb, change] = [drained ? "Drain" : "Undrain", { drained, ...selection }];
  confirmAction({
    title: `${verb} ${what} of ${cluster}?`,
    lead: drained
      ? "A drained node takes no new work. Its preemptible jobs get time to save, and then move or queue again."
      : "The nodes take work again.",
    verb,
    isGrave: drained,
    quote: () => quotePrice(pathOf(cluster), change),
    act: () => send("PATCH", pathOf(cluster), change),
  });
}

function drainedCards({ cluster, nodes, jobs }) {
  if (!nodes.length) return card("Drained", h("p", { class: "muted" }, `No node of ${cluster} is drained.`));
  const undrain = (node) =>
    h(
      "button",
      { "aria-label": `Undrain ${node}`, onclick: () => askToDrain(cluster, node, false, { nodes: [node] }) },
      "Undrain…",
    );
  const [nodePage, jobPage] = [pageOf(nodes, { size: 20 }), pageOf(jobs, { size: 20, parameter: "jobs" })];
  const fateOf = (job) => (job.preemptible ? "Is leaving" : "Stays until it ends or is cancelled");
  return [
    card(
      count(nodes.length, "drained node"),
      table(
        [
          ["Node", (node) => node],
          ["", undrain, "number"],
        ],
        nodePage.rows,
      ),
      nodePage.pager,
    ),
    jobs.length > 0 &&
      card(
        "Still on them",
        table(
          [
            ["Job", (job) => jobLink(job.id, job.name)],
            ["", fateOf],
          ],
          jobPage.rows,
        ),
        jobPage.pager,
      ),
  ];
}
