// The buttons on a job's page: its runs, and what the reader may do to it.

import { send } from "./api.js";
import { confirmAction } from "./confirm.js";
import { h } from "./dom.js";
import { quotePrice } from "./price.js";
import { rights } from "./rights.js";
import { href } from "./route.js";

const ENDED = ["succeeded", "failed", "cancelled", "rejected"];

export async function jobActions(job, route, signal) {
  const mayAct = !ENDED.includes(job.state) && (await rights(route, signal)).actsFor(job.tenant);
  return h(
    "div",
    { class: "row actions", role: "group", "aria-label": "Actions" },
    job.runs.length > 0 && h("a", { class: "button", href: href("runs", { id: job.id }) }, "Runs and logs"),
    mayAct &&
      actionsOf(job).map(([label, action]) =>
        h("button", { onclick: () => confirmAction(action) }, `${label}…`),
      ),
  );
}

function actionsOf(job) {
  const { name, kind } = job;
  const path = `jobs/${encodeURIComponent(job.id)}`;
  const changing = (changeOf, words) => ({
    ...words,
    quote: (value) => quotePrice(path, { change: changeOf(value) }),
    act: (value) => send("PATCH", path, changeOf(value)),
  });
  const priority = changing((value) => ({ priority: value }), {
    title: `Change the priority of ${name}`,
    lead: "A higher priority goes first within its tenant, and may evict the tenant's lower ones.",
    field: { label: "Priority", value: job.priority },
    verb: "Change priority",
  });
  const isService = kind === "service";
  const scale = changing((value) => ({ [isService ? "replicas" : "gpus"]: value }), {
    title: `Scale ${name}`,
    field: isService
      ? { label: "Replicas", value: job.replicas, min: 0 }
      : { label: "GPUs", value: job.gpus, min: 1 },
    verb: "Scale",
  });
  const suspend = changing(() => ({ suspended: true }), {
    title: `Suspend ${name}?`,
    lead: "It gives up its GPUs, and waits until you resume it.",
    verb: "Suspend",
  });
  const resume = changing(() => ({ suspended: false }), {
    title: `Resume ${name}?`,
    lead: "It goes back in the queue.",
    verb: "Resume",
  });
  const cancel = {
    title: `Cancel ${name}?`,
    lead: "It ends at once, and cannot be resumed.",
    verb: `Cancel the ${kind}`,
    isGrave: true,
    quote: () => quotePrice(path, { cancel: true }),
    act: () => send("DELETE", path),
  };
  return [
    (isService || kind === "slice") && ["Scale", scale],
    ["Priority", priority],
    job.state === "suspended" ? ["Resume", resume] : ["Suspend", suspend],
    ["Cancel", cancel],
  ].filter(Boolean);
}
