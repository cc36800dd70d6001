// Filters and tabs.

const byId = (id) => document.getElementById(id);
const view = { shown: items, terms: [], tab: TABS[0], selection: null };

function drawPanel() {
  const picked = new Map(TABS.map((tab) => [tab, tab.pick(view.shown, view.terms)]));
  byId("tabs").replaceChildren(...TABS.map((tab) => {
    const node = button("tab", () => show(tab, null), tab.name, " ", span("count", number(picked.get(tab).length)));
    node.ariaCurrent = tab === view.tab && !view.selection;
    return node;
  }));
  const about = (...content) => element("p", { className: "about muted" }, ...content);
  const list = picked.get(view.tab) ?? [];
  if (view.selection) {
    const [{ op, target }] = view.selection;
    const title = `${op} in ${firstFew(view.selection.map((item) => item.dtype), 9)}, ${target}`;
    const close = button("close", () => show(view.tab, null), `Back to ${view.tab.name.toLowerCase()}`);
    byId("panel").replaceChildren(about(span("", title), close), selectionPanel(view.selection));
  } else {
    byId("panel").replaceChildren(...(list.length ? [about(view.tab.about), view.tab.draw(list)] : [about("Nothing to show.")]));
  }
}

function show(tab, selection, source) {
  byId("matrices").querySelector(".selected")?.classList.remove("selected");
  source?.classList.add("selected");
  const focused = byId("tabs").contains(document.activeElement);
  Object.assign(view, { tab, selection });
  drawPanel();
  byId("panel").scrollTop = 0;
  if (focused) byId("tabs").querySelector("[aria-current=true]")?.focus();
  if (selection) byId("tabs").scrollIntoView({ block: "nearest" });
}

function applyFilters() {
  const [target, dtype, status] = ["target", "dtype", "status"].map((id) => byId(id).value);
  view.terms = byId("text").value.toLowerCase().split(/\s+/).filter(Boolean);
  view.shown = items.filter((item) =>
    (!target || item.target === target) && (!dtype || item.dtype === dtype)
    && (!status || (status === "stale" ? item.stale : item.status === status))
    && view.terms.every((term) => searchText(item).includes(term)));
  byId("shown").textContent = `${number(view.shown.length)} of ${counted(items.length, "item")}`;
  byId("matrices").replaceChildren(...matrices(view.shown, (members, source) => show(view.tab, members, source)));
  // Stay on this tab unless the filters have emptied it.
  show([view.tab, ...TABS].find((tab) => tab?.pick(view.shown, view.terms).length) ?? view.tab, null);
}

function offer(id, values) {
  for (const value of new Set(values)) byId(id).append(element("option", { value }, value));
  byId(id).onchange = applyFilters;
}

const statusesPresent = new Set(items.flatMap((item) => (item.stale ? [item.status, "stale"] : [item.status])));
offer("target", items.map((item) => item.target));
offer("dtype", dtypes);
offer("status", [...STATUSES, "stale"].filter((status) => statusesPresent.has(status)));

let typing;
byId("text").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(applyFilters, 120);
};
byId("theme").onclick = () => {
  const { style } = document.documentElement;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
};
applyFilters();
