// The lists beside the matrix. Each tab picks its entries from the filtered items, and draws them.

function bugCard(members) {
  const [first, ...others] = members.sort((a, b) => a.rank - b.rank);
  const alike = `${counted(others.length, "more item")} with the same likely cause, in `
    + firstFew(dtypes.filter((dtype) => others.some((item) => item.dtype === dtype)), 9);
  return element("article", { className: "bug" },
    element("h3", {}, sign(first.status), span("", span("id", first.id), span("reason", first.reason))),
    evidence(first),
    first.checks.length > 0 && folded("aside", "Every check", () => checksTable(first)),
    others.length > 0 && folded("aside alike", alike, () => itemList(others)));
}

function failuresPanel(list) {
  const bugs = [...groupBy(list, (item) => item.bug).values()];
  return paged(element("div"), bugs, bugCard, 15);
}

function passesPanel(list) {
  const measured = list.filter((item) => item.margin != null);
  const bins = Array(10).fill(0);
  for (const { margin } of measured) bins[Math.max(0, Math.min(Math.floor(margin * 10), 9))] += 1;
  const columns = bins.map((count, index) => {
    const column = span("column");
    column.style.height = `${(64 * count) / Math.max(...bins)}px`;
    return span("bin", number(count), column, span("muted", `${index * 10}–${index * 10 + 10}%`));
  });
  return element("div", {},
    measured.length > 0 && element("div", { className: "histogram" }, columns), itemList(list.sort(closestFirst)));
}

function byReason(keyOf) {
  return (list) => {
    const groups = [...groupBy(list, keyOf)].sort((a, b) => b[1].length - a[1].length);
    const draw = ([reason, members]) => folded("group",
      [span("reason", reason), span("muted", `${counted(members.length, "item")}: ${firstFew(members.map((item) => item.op), 6)}`)],
      () => itemList(members));
    return paged(element("div"), groups, draw, 50);
  };
}

function changesPanel(list) {
  return element("div", {}, [...groupBy(list, (change) => change.kind)].flatMap(([kind, changes]) => [
    element("h2", {}, kind[0].toUpperCase() + kind.slice(1), " ", span("muted", number(changes.length))),
    table("changes", ["item", "baseline", "now"], changes.map(({ id, before, after }) => [span("id", id), before, after])),
  ]));
}

const changes = Object.entries(data.changes ?? {}).flatMap(([kind, found]) =>
  found.map(([id, before, after]) => ({ kind, id, before, after })));

// An item that this run lacks has only its id to be filtered by.
function changesAmong(shown, terms) {
  const ids = changes.length > 0 && new Set(shown.map((item) => item.id));
  return changes.filter(({ id, after }) =>
    (after === "absent" ? terms.every((term) => id.toLowerCase().includes(term)) : ids.has(id)));
}

function statusTab(status, about, draw = byReason((item) => item.reason)) {
  const name = status[0].toUpperCase() + status.slice(1);
  return { name, about, draw, pick: (shown) => shown.filter((item) => item.status === status) };
}

const TABS = [
  {
    name: "Failures", about: "One entry for each likely cause.", draw: failuresPanel,
    pick: (shown) => shown.filter((item) => item.bug != null),
  },
  {
    name: "Changes", about: "Since the baseline.", draw: changesPanel, always: data.changes != null,
    pick: changesAmong,
  },
  statusTab("passed", "Verified. By the worst error as a share of its bound, closest first.", passesPanel),
  statusTab("known", "Wrong, and listed in a known-issues file. Not verified."),
  {
    name: "Stale", about: "A known-issues entry names these, but they no longer fail.",
    draw: byReason((item) => item.stale), pick: (shown) => shown.filter((item) => item.stale),
  },
  statusTab("inconclusive", "Nothing failed, but a wrong answer might not have either. Not verified."),
  statusTab("unsupported", "The backend does not implement these. Not verified."),
  statusTab("skipped", "Not run. Not verified."),
].filter((tab) => tab.always || tab.pick(items, []).length > 0);

function selectionPanel(members) {
  const list = itemList(members.toSorted((a, b) => gravity(a) - gravity(b) || closestFirst(a, b)));
  list.firstChild.open = true;
  return list;
}
