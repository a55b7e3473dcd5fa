// Formats numbers, times and sentences.

const UNITS_S = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
];
const numbers = new Intl.NumberFormat(undefined, { maximumFractionDigits: 1 });
const moments = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const number = (value) => numbers.format(value);
export const moment = (timeS) => moments.format(timeS * 1000);
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const percent = (part, whole) => `${Math.round((100 * part) / (whole || 1))}%`;
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const sentence = (text) => capital(text).replace(/\.?$/, ".");
export const sum = (items, amountOf) => items.reduce((total, item) => total + amountOf(item), 0);

export function duration(seconds) {
  const [unit, lengthS] = UNITS_S.find(([, unitS]) => seconds >= 2 * unitS) ?? ["s", 1];
  return `${Math.floor(Math.max(seconds, 0) / lengthS)} ${unit}`;
}

/** Formats a link's reserved and total bandwidth, such as `3.2 of 12.8 Tb/s`. */
export function linkUse(link) {
  if (!link.gbps) return "down";
  const [unit, gbps] = link.gbps >= 1000 ? ["Tb/s", 1000] : ["Gb/s", 1];
  return `${number(link.reserved_gbps / gbps)} of ${number(link.gbps / gbps)} ${unit}`;
}
