"use strict";
// Unpacks what page.py packed.

// Each status has a sign as well as a colour. Gravest first.
const SIGNS = {
  crashed: "‼", failed: "✕", inconclusive: "?", known: "K", passed: "✓", unsupported: "U", "no-numbers": "N",
  skipped: "S",
};
const inWords = (status) => (status === "no-numbers" ? "no number compared" : status);
const STATUSES = Object.keys(SIGNS);

const UNPRINTABLE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]/gu;
const printable = (text) =>
  String(text).replace(UNPRINTABLE, (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`);

const data = JSON.parse(document.getElementById("data").textContent);
const words = data.words.map(printable);
const dtypes = data.dtypes.map(printable);

const items = data.items.map((packed) => {
  const [op, name, dtype, backend, device, status] = packed.slice(0, 6).map((index) => words[index]);
  const [margin, checks, { heatmap, ...texts }] = packed.slice(6);
  const id = `${op}-${name}-${dtype}-${backend}-${device}`;
  const item = { id, op, dtype, status, margin, checks, heatmap, target: `${backend} on ${device}` };
  for (const key in texts) item[key] = words[texts[key]];
  return item;
});

data.bugs.forEach((members, bug) =>
  members.forEach((index, rank) => Object.assign(items[index], { bug, rank })));

// What was not compared, each with the items that have it.
const omissions = data.omissions.map(([kind, what, why, leavesWhole, members]) => {
  const omission = { kind, title: printable(`${kind}: ${what || why}`), why: what && printable(why), leavesWhole };
  for (const index of members) {
    (items[index].omissions ??= []).push(omission);
    items[index].partly ||= !leavesWhole;
  }
  return omission;
});

function checksOf(item) {
  return item.checks.map(([index, margin, sensitivity, blindShare]) => {
    const [name, status, remarks] = data.outcomes[index].map(printable);
    return { name, status, remarks: remarks.trim(), margin, sensitivity, blindShare };
  });
}

function groupBy(list, keyOf) {
  const groups = new Map();
  for (const entry of list) {
    const key = keyOf(entry);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(entry);
  }
  return groups;
}

const gravity = (item) => STATUSES.indexOf(item.status);
const gravest = (list) => list.reduce((least, item) => Math.min(least, gravity(item)), STATUSES.length);
const closestFirst = (a, b) => (b.margin ?? -1) - (a.margin ?? -1);
