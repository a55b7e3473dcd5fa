// Formats numbers, times and sentences. Every number that a page shows is rounded by `number`.

const UNITS_S = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
];
// Three significant digits, or the whole part if that is longer: 0.125, 12.8, 1,024.
const numbers = new Intl.NumberFormat(undefined, {
  maximumSignificantDigits: 3,
  maximumFractionDigits: 0,
  roundingPriority: "morePrecision",
});
const moments = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const number = (value) => numbers.format(value);
export const moment = (timeS) => moments.format(timeS * 1000);
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const sentence = (text) => capital(text).replace(/\.?$/, ".");
export const sum = (items, amountOf) => items.reduce((total, item) => total + amountOf(item), 0);

/** Returns the noun as it goes with the amount that `number` shows. */
export const nounFor = (amount, one, many = `${one}s`) => (number(amount) === number(1) ? one : many);
export const count = (amount, one, many) => `${number(amount)} ${nounFor(amount, one, many)}`;

/** Formats a share in whole percents. Only nothing is 0%, and only the whole is 100%. */
export function percent(part, whole) {
  const exact = (100 * part) / (whole || 1);
  if (exact > 1e-6 && exact < 0.5) return "<1%";
  if (exact >= 99.5 && exact < 100 - 1e-6) return ">99%";
  return `${number(Math.round(exact))}%`;
}

export function duration(seconds) {
  const [unit, lengthS] = UNITS_S.find(([, unitS]) => seconds >= 2 * unitS) ?? ["s", 1];
  return `${number(Math.floor(Math.max(seconds, 0) / lengthS))} ${unit}`;
}

/** Formats a part of some bandwidth, such as `3.2 of 12.8 Tb/s`. */
export function bandwidth(partGbps, wholeGbps) {
  const [unit, gbps] = wholeGbps >= 1000 ? ["Tb/s", 1000] : ["Gb/s", 1];
  return `${number(partGbps / gbps)} of ${number(wholeGbps / gbps)} ${unit}`;
}

export const isShrunken = (link) => link.lost_gbps > 0;

/** Formats what is reserved on a spine link, and says if some of the link is lost. */
export function linkUse(link) {
  if (isShrunken(link) && !link.gbps && !link.outside_gbps) return "down";
  const use = bandwidth(link.reserved_gbps, link.gbps);
  const [reserved, whole] = use.split(" of ");
  return isShrunken(link) ? `Shrunk to ${whole}, with ${reserved} reserved` : use;
}
