// The lists beside the matrix. Each tab picks its entries from the filtered items, and draws them.

function bugCard(members) {
  const [first, ...others] = members.sort((a, b) => a.rank - b.rank);
  const alike = `${counted(others.length, "more item")} with the same likely cause, in `
    + firstFew(dtypes.filter((dtype) => others.some((item) => item.dtype === dtype)), 9);
  return element("article", { className: "bug" },
    element("h3", {}, sign(first.status), span("", span("id", first.id), span("reason", first.reason)), linkTo(first)),
    data.onsets[first.bug] && element("p", { className: "onset" }, data.onsets[first.bug]),
    evidence(first),
    first.checks.length > 0 && folded("aside", "Every check", () => checksTable(first)),
    others.length > 0 && folded("aside alike", alike, () => itemList(others), others.some(isOpen)));
}

function failuresPanel(list) {
  const bugs = [...groupBy(list, (item) => item.bug).values()];
  const advice = data.advice.length > 0 && element("p", { className: "advice" }, printable(data.advice.join(" ")));
  const entries = data.entries.length > 0 && element("div", { className: "advice entries" },
    "Known issues with their symptoms filled in, to replace those in the file:",
    data.entries.map((text) => element("pre", {}, text)));
  return paged(element("div", {}, advice, entries), bugs, bugCard, 15, { reach: bugs.findIndex((bug) => bug.some(isOpen)) });
}

function passesPanel(list) {
  const measured = list.filter((item) => item.margin != null);
  const bins = Array(10).fill(0);
  for (const { margin } of measured) bins[Math.max(0, Math.min(Math.floor(margin * 10), 9))] += 1;
  const columns = bins.map((count, index) => {
    const column = span("column");
    column.style.height = `${(64 * count) / Math.max(...bins)}px`;
    return span("bin", number(count), column, span("muted", `${index * 10}–\n${index * 10 + 10}%`));
  });
  return element("div", {},
    measured.length > 0 && element("div", { className: "histogram" }, columns), itemList(list.sort(closestFirst)));
}

// Each group is a title, its items and perhaps a remark.
function groupList(groups) {
  const reach = groups.findIndex(([, members]) => members.some(isOpen));
  const draw = (group) => {
    const [title, members, remark] = group;
    const extent = `${counted(members.length, "item")}: ${firstFew(members.map((item) => item.op), 6)}`;
    const summary = [span("reason", title), remark && span("muted", remark), span("muted", extent)];
    return folded("group", summary, () => itemList(members), group === groups[reach]);
  };
  return paged(element("div"), groups, draw, 50, { reach });
}

const byReason = (keyOf) => (list) => groupList([...groupBy(list, keyOf)].sort((a, b) => b[1].length - a[1].length));

function omissionsPanel(list) {
  const having = groupBy(list.flatMap((item) => item.omissions.map((omission) => ({ item, omission }))), (each) => each.omission);
  return groupList(omissions.filter((omission) => !omission.leavesWhole && having.has(omission))
    .map((omission) => [omission.title, having.get(omission).map(({ item }) => item), omission.why]));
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
function changesAmong(shown, { text }) {
  const terms = text.toLowerCase().split(/\s+/);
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
  {
    name: "Partly checked", draw: omissionsPanel, pick: (shown) => shown.filter((item) => item.partly),
    about: "A check or a variant gave no verdict on these, or failed and was excused. Each has the reason of its first item.",
  },
  statusTab("known", "Wrong, and listed in a known-issues file. Not verified."),
  {
    name: "Stale", about: "A known-issues entry names these, but they no longer fail.",
    draw: byReason((item) => item.stale), pick: (shown) => shown.filter((item) => item.stale),
  },
  statusTab("inconclusive", "Nothing failed, but a wrong answer might not have either. Not verified."),
  statusTab("unsupported", "The backend does not implement these. Not verified."),
  {
    ...statusTab("no-numbers", "They passed on empty tensors, or by refusing invalid input. No value is verified."),
    name: "No numbers",
  },
  statusTab("skipped", "Not run. Not verified."),
].filter((tab) => tab.always || tab.pick(items, BLANK).length > 0)
  .map((tab) => ({ ...tab, key: tab.name.toLowerCase().replace(" ", "-") }));

function selectionPanel(members) {
  const list = members.toSorted((a, b) => gravity(a) - gravity(b) || !a.replay - !b.replay || closestFirst(a, b));
  const open = list.find(isOpen) ?? list.find((item) => item.bug != null && item.replay) ?? list[0];
  return itemList(list, (item) => itemRow(item, item === open));
}
