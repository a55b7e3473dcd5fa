// The tenant tree: what each uses inside its floor, and what it borrows.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { number, percent } from "./format.js";
import { pageOf, pagedTable } from "./paging.js";
import { bar, choices, swatch } from "./parts.js";
import { href } from "./route.js";

const [USED, BORROWED, FLOOR, CEILING] = ["running", "leaving", "text", "faulty"].map(
  (name) => `var(--${name})`,
);
const NAMES = {
  gpus: "GPUs",
  gpu_cores: "GPU cores",
  hbm_gib: "HBM GiB",
  cpus: "CPUs",
  memory_gib: "Memory GiB",
  rdma_gbps: "RDMA Gb/s",
  spine_gbps: "Spine Gb/s",
};

export class TenantsView {
  element = h("div", { class: "column page" });

  async show({ at, resource: asked }, _, signal) {
    const tree = await get("tenants", { at }, signal);
    const tenants = flatten(tree.tenants);
    const named = tenants.flatMap(({ used, floor, ceiling }) =>
      Object.keys({ ...used, ...floor, ...ceiling }),
    );
    const resources = [...new Set(["gpus", ...named.sort()])];
    const resource = resources.includes(asked) ? asked : "gpus";
    const nameOf = (key) => NAMES[key] ?? key.replace("gpus/", "");
    patch(
      this.element,
      h(
        "div",
        { class: "row" },
        h("h1", {}, "Tenants"),
        choices("Resource", "resource", resources, resource, nameOf),
      ),
      tree.warnings.map((warning) => h("div", { class: "card warning" }, warning)),
      pagedTable(columnsOf(tenants, resource), pageOf(tenants, { size: 100 })),
      legend(),
    );
  }
}

function flatten(tenants) {
  return tenants.flatMap((tenant) => [tenant, ...flatten(tenant.children)]);
}

function columnsOf(tenants, resource) {
  const amountsOf = (tenant) =>
    [tenant.used, tenant.floor, tenant.ceiling].map((amounts) => amounts[resource] ?? 0);
  const scale = Math.max(...tenants.flatMap(amountsOf));
  const amount = (key) => (tenant) =>
    resource in tenant[key] ? number(tenant[key][resource]) : h("span", { class: "muted" }, "–");
  return [
    ["Tenant", nameOf],
    ["Weight", (tenant) => number(tenant.weight), "number"],
    ["Use", (tenant) => useOf(tenant, resource, scale)],
    ["Used", amount("used"), "number"],
    ["Floor", amount("floor"), "number"],
    ["Borrowed", amount("borrowed"), "number"],
    ["Ceiling", amount("ceiling"), "number"],
    [
      "Share",
      (tenant) => h("span", { title: tenant.dominant_resource ?? undefined }, percent(tenant.share, 1)),
      "number",
    ],
    [
      "Waiting",
      ({ path, waiting_jobs: jobs }) =>
        jobs ? h("a", { href: href("queue", { tenant: path }) }, number(jobs)) : 0,
      "number",
    ],
  ];
}

function nameOf({ path, children }) {
  const steps = path.split("/");
  const look = { class: children.length ? "tenant branch" : "tenant", "--depth": steps.length - 1 };
  return h("div", look, h("a", { href: href("jobs", { tenant: path }), title: path }, steps.at(-1)));
}

function useOf({ used, borrowed, floor, ceiling }, resource, scale) {
  const lent = borrowed[resource] ?? 0;
  const marks = [
    [floor[resource], FLOOR],
    [ceiling[resource], CEILING],
  ].filter(([amount]) => amount !== undefined);
  return bar(
    scale,
    [
      [(used[resource] ?? 0) - lent, USED],
      [lent, BORROWED],
    ],
    marks,
  );
}

function legend() {
  const mark = (colour) => h("i", { class: "mark", "--colour": colour });
  const items = [
    [swatch(USED), "Used"],
    [swatch(BORROWED), "Borrowed, above the floor"],
    [mark(FLOOR), "Floor"],
    [mark(CEILING), "Ceiling"],
  ];
  return h(
    "div",
    { class: "row legend" },
    items.map((item) => h("span", {}, item)),
  );
}
