// Draws the view, and changes it.

const byId = (id) => document.getElementById(id);
// What is on the screen: the filters that it was drawn for, the items that passed them, and the tab.
const drawn = { filters: null, shown: items, tab: null };

function go(changes, replace = false) {
  writeAddress(changes, replace);
  draw();
}

function draw() {
  const filters = JSON.stringify(FILTERS.map((key) => view[key]));
  if (filters !== drawn.filters) {
    Object.assign(drawn, { filters, shown: items.filter(filterFor(view)) });
    byId("shown").textContent = `${number(drawn.shown.length)} of ${counted(items.length, "item")}`;
    byId("matrices").replaceChildren(...matrices(drawn.shown, select));
  }
  drawControls();
  markSelection(byId("matrices"));
  const focused = byId("results").contains(document.activeElement);
  drawPanel();
  if (focused) (byId("tabs").querySelector("[aria-current=true]") ?? byId("panel")).focus({ preventScroll: true });
}

function drawControls() {
  for (const key of FILTERS) {
    const control = byId(key);
    // A link may come from a run that had other dtypes or backends.
    if (control.options && ![...control.options].some(({ value }) => value === view[key])) offer(key, [view[key]]);
    if (control.value !== view[key]) control.value = view[key];
  }
  byId("clear").disabled = !FILTERS.some((key) => view[key]);
}

function select(selection) {
  go({ ...NO_SELECTION, ...selection });
  byId("tabs").scrollIntoView({ block: "nearest" });
}

// The title and items of a row or cell of the matrix, or of a link to one item.
function selected() {
  if (view.op) {
    const members = drawn.shown.filter((item) =>
      item.op === view.op && item.target === view.on && (!view.in || item.dtype === view.in));
    return [`${view.op} in ${view.in || "every dtype"}, ${view.on}`, members];
  }
  return view.item && !view.tab ? [view.item, items.filter(isOpen)] : null;
}

function drawPanel() {
  const picked = new Map(TABS.map((tab) => [tab, tab.pick(drawn.shown, view)]));
  // Stay on the tab that was asked for, unless the filters have emptied it.
  const asked = TABS.find((tab) => tab.key === view.tab);
  const filled = [asked, ...TABS].find((tab) => picked.get(tab)?.length);
  const current = (drawn.tab = (asked && !asked.pick(items, BLANK).length ? asked : filled) ?? asked ?? TABS[0]);
  const selection = selected();
  byId("tabs").replaceChildren(...TABS.map((tab) => {
    const count = picked.get(tab).length;
    const node = button("tab", () => go({ ...NO_SELECTION, tab: tab.key }), tab.name, " ", span("count", number(count)));
    node.ariaCurrent = tab === current && !selection;
    node.disabled = !count && tab !== current && tab.pick(items, BLANK).length > 0;
    return node;
  }));
  const about = (...content) => element("p", { className: "about muted" }, ...content);
  const panel = byId("panel");
  if (selection) {
    const [title, members] = selection;
    const close = current && button("close", () => go(NO_SELECTION), `Back to ${current.name.toLowerCase()}`);
    panel.replaceChildren(about(span("", printable(title)), close),
      members.length ? selectionPanel(members) : about("This run has no such item, or the filters hide it."));
  } else {
    const list = picked.get(current) ?? [];
    panel.replaceChildren(...(list.length ? [about(current.about), current.draw(list)] : [about("Nothing to show.")]));
  }
  panel.scrollTop = 0;
  if (view.item) panel.querySelector(".item[open] > summary")?.scrollIntoView({ block: "center" });
}

function offer(id, values) {
  for (const value of new Set(values)) byId(id).append(element("option", { value }, printable(id === "status" ? inWords(value) : value)));
}

const labelsPresent = new Set(items.flatMap(labelsOf));
offer("target", items.map((item) => item.target));
offer("dtype", dtypes);
offer("status", [...STATUSES, "stale", PARTLY_CHECKED, ...omissions.map(({ kind }) => kind)]
  .filter((label) => labelsPresent.has(label)));

let typing;
function applyControls(replace) {
  clearTimeout(typing);
  const filters = Object.fromEntries(FILTERS.map((key) => [key, byId(key).value]));
  // The op chosen in a matrix stays chosen while the filters let any of its items through.
  const on = filters.target || view.on;
  const left = items.filter((item) => item.op === view.op && item.target === on).filter(filterFor(filters));
  const kept = left.length > 0 && { op: view.op, on, in: left.some((item) => item.dtype === view.in) ? view.in : "" };
  go({ ...NO_SELECTION, ...kept, ...filters }, replace);
}
for (const key of FILTERS.slice(1)) byId(key).onchange = () => applyControls(false);
byId("text").oninput = () => {
  clearTimeout(typing);
  // A whole query is one step back.
  typing = setTimeout(() => applyControls(Boolean(view.text && byId("text").value)), 120);
};
byId("clear").onclick = () => {
  go({ ...BLANK, tab: view.tab });
  byId("text").focus();
};
byId("panel").addEventListener("itemtoggle", ({ detail: { item, open } }) => {
  if (open === isOpen(item) || (!view.op && view.item && !view.tab)) return;
  writeAddress({ item: open ? item.id : "", tab: view.op ? view.tab : drawn.tab.key }, true);
});
byId("skip").onclick = () => byId("panel").focus();

const THEME = "gradient-harness-theme";
function withStorage(use) {
  try {
    use(localStorage);
  } catch {
    // A sandbox has none, and the theme then lasts until the page is left.
  }
}
byId("theme").onclick = () => {
  const { style } = document.documentElement;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
  withStorage((storage) => storage.setItem(THEME, style.colorScheme));
};
withStorage((storage) => (document.documentElement.style.colorScheme = storage.getItem(THEME) ?? ""));

function followAddress() {
  clearTimeout(typing);
  readAddress();
  draw();
}
addEventListener("hashchange", followAddress);
followAddress();
