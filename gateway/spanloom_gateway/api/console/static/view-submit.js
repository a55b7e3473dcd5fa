// The form for a new job. It shows the plan before anything is submitted.

import { get, send } from "./api.js";
import { confirmAction } from "./confirm.js";
import { h, patch } from "./dom.js";
import { count, sentence, sum } from "./format.js";
import { HIDDEN, empty, reasonOf, withCode } from "./parts.js";
import { stopsOf } from "./price.js";
import { rights, whyNot } from "./rights.js";
import { href } from "./route.js";

const MAX_VICTIMS = 20;
const CLASSES = ["batch", "inference", "critical"];

const options = (values) => values.map((value) => h("option", {}, value));
const leavesOf = (tenants) =>
  tenants.flatMap(({ path, children }) => (children.length ? leavesOf(children) : path));
const field = (label, control, kind = "") => h("label", { class: `field ${kind}` }, label, control);

export class SubmitView {
  #tenant = h("select", { name: "tenant", required: "" });
  #alert = h("p", { class: "whole", role: "alert" });
  #refusal = h("div", {});
  #form = h(
    "form",
    { class: "card fields", onsubmit: (event) => this.#plan(event) },
    field("Name", h("input", { name: "name", required: "", autocomplete: "off" })),
    field("Tenant", this.#tenant),
    field("GPUs", h("input", { name: "gpus", type: "number", min: 0, value: 8, required: "" })),
    field("Class", h("select", { name: "class" }, options(CLASSES))),
    field("Priority", h("input", { name: "priority", type: "number", value: 0, required: "" })),
    field(
      "Time limit, in hours",
      h("input", { name: "hours", type: "number", min: 0, step: "any", placeholder: "None" }),
    ),
    field("Image", h("input", { name: "image" }), "whole"),
    field(
      "Command, which sh runs in each worker",
      h("textarea", {
        name: "command",
        rows: 2,
        spellcheck: false,
        placeholder: "With none, the job only holds its GPUs",
      }),
      "whole",
    ),
    h(
      "label",
      { class: "whole check" },
      h("input", { name: "saves", type: "checkbox" }),
      "It saves a checkpoint when it is asked to",
    ),
    field(
      "Other keys of a job, as JSON",
      h("textarea", {
        name: "others",
        rows: 3,
        spellcheck: false,
        placeholder: '{"within": "rack", "retries": 2}',
      }),
      "whole",
    ),
    this.#alert,
    h(
      "div",
      { class: "row whole buttons" },
      h("span", { class: "muted grow" }, "Nothing is submitted until you have seen the plan."),
      h("button", { class: "primary" }, "Plan"),
    ),
  );
  element = h("div", { class: "column page narrow" }, h("h1", {}, "Submit a job"), this.#refusal, this.#form);

  async show(route, _, signal) {
    const { maySubmit, actsFor } = await rights(route, signal);
    if (maySubmit && !this.#tenant.length) {
      const own = leavesOf((await get("tenants", {}, signal)).tenants).filter(actsFor);
      patch(this.#tenant, options(own));
      if (own.includes(route.tenant)) this.#tenant.value = route.tenant;
    }
    this.#form.hidden = !maySubmit;
    patch(this.#refusal, !maySubmit && empty(whyNot(route, "submit a job")));
  }

  #plan(event) {
    event.preventDefault();
    patch(this.#alert);
    let spec;
    try {
      spec = specOf(Object.fromEntries(new FormData(this.#form)));
    } catch (error) {
      return patch(this.#alert, sentence(error.message));
    }
    // With one key for the dialog, trying again after a lost answer cannot submit the job twice.
    const headers = { "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-") };
    confirmAction({
      title: `Submit ${spec.name}?`,
      lead: "This is what it would get now, if no other job were waiting.",
      verb: "Submit",
      quote: () => quotePlan(spec),
      act: async () => location.assign(href("job", { id: (await send("POST", "jobs", spec, headers)).id })),
    });
  }
}

function specOf(form) {
  let others;
  try {
    others = JSON.parse(form.others.trim() || "{}");
  } catch (error) {
    throw new Error(`the other keys are not valid JSON: ${error.message}`);
  }
  if (others?.constructor !== Object) throw new Error("the other keys must be one JSON object, in braces");
  return {
    name: form.name,
    tenant: form.tenant,
    gpus: Number(form.gpus),
    class: form.class,
    priority: Number(form.priority),
    time_limit_s: form.hours * 3600 || undefined,
    image: form.image.trim() || undefined,
    command: form.command.trim() ? ["sh", "-c", form.command.replaceAll("\r\n", "\n")] : undefined,
    checkpoint_on_request: "saves" in form,
    ...others,
  };
}

async function quotePlan(spec) {
  const warnings = [];
  const plan = await send("POST", "plans", spec, {}, (warning) => warnings.push(warning));
  const costs = Object.entries(plan.costs).sort(([, one], [, other]) => other.redone - one.redone);
  const read = async ([id, cost]) => ({ ...(await get(`jobs/${id}/timeline`)).job, cost });
  const victims = await Promise.all(costs.slice(0, MAX_VICTIMS).map(read));
  const total = {
    redone: sum(costs, ([, cost]) => cost.redone),
    overhead: sum(costs, ([, cost]) => cost.overhead),
    is_upper_bound: costs.some(([, cost]) => cost.is_upper_bound),
  };
  const clusters = [...new Set(plan.workers.map(({ cluster }) => cluster))].join(", ");
  return {
    stops: plan.victims.toSorted(),
    content: [
      warnings.map((warning) => h("p", { class: "verdict costly" }, sentence(warning))),
      plan.fits
        ? h("p", {}, h("b", {}, `It fits, as ${count(plan.workers.length, "worker")} in ${clusters}.`))
        : h("p", {}, h("b", {}, "It cannot start now. "), plan.reason && reasonOf(plan.reason)),
      h(
        "div",
        { class: "muted" },
        plan.explanation.map((line) => h("div", {}, withCode(line))),
      ),
      plan.fits
        ? stopsOf(victims, costs.length, plan.victims.filter((id) => id === HIDDEN).length, total)
        : h(
            "p",
            { class: "verdict costly" },
            "Nothing is stopped now. If it waits, it may come to evict other jobs.",
          ),
    ],
  };
}
