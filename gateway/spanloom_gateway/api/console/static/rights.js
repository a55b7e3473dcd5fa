// What the console offers to do. The gateway checks every request for itself, whatever is offered here.

import { get } from "./api.js";

export const isWithin = (path, subtree) => `${path}/`.startsWith(`${subtree}/`);

let identity = null;

/** Returns what these grants may do at the route's moment, which is nothing in the past. */
export function rightsOf({ grants }, { at }) {
  const usable = at === undefined ? grants : [];
  const isAdmin = usable.some(({ role }) => role === "admin");
  const subtrees = usable.filter(({ role }) => role === "member").map(({ tenant }) => tenant);
  return {
    mayDrain: isAdmin,
    maySubmit: isAdmin || subtrees.length > 0,
    actsFor: (tenant) => isAdmin || subtrees.some((subtree) => isWithin(tenant, subtree)),
  };
}

export async function rights(route, signal) {
  identity ??= await get("identity", {}, signal); // a token's grants never change
  return rightsOf(identity, route);
}

export const whyNot = ({ at }, deed) =>
  at === undefined ? `Your role may not ${deed}.` : `This is the past. Go live to ${deed}.`;
