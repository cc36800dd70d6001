// The pieces that the page is drawn from. Text only ever enters as text nodes, never as markup.

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

const span = (className, ...children) => element("span", { className }, ...children);
const button = (className, onclick, ...children) =>
  element("button", { type: "button", className, onclick }, ...children);
const number = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

// Rounding makes no figure look like nothing, or like exactly the bound.
function percent(share) {
  if (share > 0 && share < 0.01) return "<1%";
  return share > 0.99 && share < 1 ? ">99%" : `${Math.round(share * 100)}%`;
}

function multiple(ratio) {
  if (ratio > 1 && ratio < 1.05) return "just over 1×";
  return ratio < 1000 ? `${+ratio.toPrecision(2)}×` : `${ratio.toExponential(0)}×`;
}

const sign = (status) =>
  element("span", { className: `sign ${status}`, title: inWords(status) }, STATUSES.includes(status) ? SIGNS[status] : "");

function firstFew(names, limit) {
  const distinct = [...new Set(names)];
  const rest = distinct.length > limit ? ` and ${number(distinct.length - limit)} more` : "";
  return distinct.slice(0, limit).join(", ") + rest;
}

function bar(share) {
  const filled = span("filled");
  filled.style.width = `${Math.min(share, 1) * 100}%`;
  return span("bar", filled);
}

const marginGauge = (margin, unit = "") => margin != null && span("gauge", bar(margin), percent(margin) + unit);

// Appends `list` to `parent` a page at a time, and at first as far as the entry at `reach`.
function paged(parent, list, draw, size, { wrap = (more) => more, reach = 0 } = {}) {
  const show = (start, end) => {
    const nodes = list.slice(start, end).map(draw);
    for (const node of nodes) parent.append(node);
    if (start) nodes[0].querySelector("summary, a, button")?.focus({ preventScroll: true });
    const left = list.length - end;
    if (left <= 0) return;
    const more = wrap(button("more", () => { more.remove(); show(end, end + size); }, `Show more (${number(left)} left)`));
    parent.append(more);
  };
  show(0, Math.max(size, reach + 1));
  return parent;
}

// A disclosure whose body is drawn when it is first opened.
function folded(className, summary, drawBody, open = false) {
  const node = element("details", { className, open }, element("summary", {}, summary), open && drawBody());
  if (!open) node.addEventListener("toggle", () => node.append(drawBody()), { once: true });
  return node;
}

// Cells stop at a ceiling. `worst` is the true figure, which older files lack.
function worstInWords(worst, worstCell) {
  if (worst > 0) return multiple(Math.max(worst, worstCell));
  return `${worstCell >= data.ceiling ? "at least " : ""}${multiple(worstCell)}`;
}

function heatmap({ subject, shape, cells, starts, worst: trueWorst }) {
  if (!Array.isArray(cells) || !cells.every(Array.isArray) || !cells[0]?.length) return null;
  const worst = cells.flat().reduce((most, ratio) => Math.max(most, ratio), 0);
  const grid = element("div", { className: "grid", role: "img", ariaLabel: "Where the errors lie" });
  grid.style.gridTemplate = `repeat(${cells.length}, 1fr) / repeat(${cells[0].length}, 1fr)`;
  grid.style.height = `${Math.min(cells.length * 16, 96)}px`;
  cells.forEach((ratios, row) => ratios.forEach((ratio, column) => {
    if (!(ratio > 1)) return;
    const cell = element("i", { title: `${worstInWords(undefined, ratio)} the bound` });
    cell.style.gridArea = `${row + 1} / ${column + 1}`;
    cell.style.opacity = 0.4 + (0.6 * Math.log(ratio)) / Math.log(worst);
    grid.append(cell);
  }));
  const beyond = trueWorst === null ? "beyond it: at worst not finite, or off where it must be exact"
    : `up to ${worstInWords(trueWorst, worst)} the bound`;
  const key = span("key", span("swatch"), "within the bound", worst > 1 && [span("swatch ramp"), beyond]);
  const from = Array.isArray(starts) && starts.some(Boolean) ? `, none before index (${starts.join(", ")})` : "";
  const title = printable(`Errors in ${subject ?? "the result"}, shape (${[shape ?? []].flat().join(", ")})${from}`);
  const plot = element("div", { className: "plot" }, grid, lastAxis([shape ?? []].flat()));
  plot.style.maxWidth = `${Math.max(cells[0].length * 36, 180)}px`;
  return element("figure", { className: "heatmap" }, element("figcaption", {}, span("", title), key), plot);
}

const lastAxis = (shape) => shape.at(-1) > 1 && element("div", { className: "axis" },
  span("", "0"), span("", `axis ${shape.length - 1}`), span("", number(shape.at(-1) - 1)));

// The command's paths are relative to the folder where the harness was started.
function whereToReplay(saved = "") {
  const failures = saved.split(/[\\/]/).slice(0, -2).join("/");
  const report = `/${failures.replace(/failures$/, "")}`;
  const here = location.protocol === "file:" && location.pathname.replace(/[^/]*$/, "");
  const folder = here && failures && decoded(here);
  if (folder && folder.endsWith(report)) return `Run it in ${printable(folder.slice(0, -report.length) || "/")}`;
  const start = data.startedIn ? printable(data.startedIn) : "the folder where the harness was started";
  const isInside = failures && !/^(\/|\.\.|\w:)/.test(failures);
  return `Run it in ${start}${isInside ? `, or in a copy of it that holds ${failures}/` : ""}`;
}

function decoded(path) {
  try {
    return decodeURIComponent(path);
  } catch {
    return null;
  }
}

function replayCommand({ replay: command, saved }) {
  const code = element("code", {}, command);
  let resetting;
  const copy = button("", async () => {
    getSelection().selectAllChildren(code);
    const copied = await navigator.clipboard?.writeText(command).then(() => true, () => false);
    copy.textContent = copied || document.execCommand("copy") ? "Copied" : "Selected";
    clearTimeout(resetting);
    resetting = setTimeout(() => (copy.textContent = "Copy"), 1500);
  }, "Copy");
  copy.ariaLive = "polite";
  return element("div", {},
    element("div", { className: "replay" }, code, copy), element("p", { className: "help" }, whereToReplay(saved)));
}

// Only the first few failures of a likely cause are saved.
function savedFellow(item) {
  const fellow = data.bugs[item.bug]?.map((index) => items[index]).find((each) => each.replay);
  return fellow && element("p", { className: "fellow" },
    "Not saved. A saved failure with the same likely cause: ", linkTo(fellow, fellow.id));
}

function table(className, header, rows) {
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  const body = paged(element("tbody"), rows, (cells) => row("td", cells), 100, { wrap: wholeRow });
  return element("table", { className }, element("thead", {}, row("th", header)), body);
}

const wholeRow = (content) => element("tr", {}, element("td", { colSpan: 99 }, content));

const COLUMNS = {
  "worst error / bound": "the largest error, as a share of the most that rounding can explain",
  "would catch": "the smallest relative error of a whole tensor that would have failed, where 1e-2 is 1%",
  "zero would pass": "the share of non-zero elements whose bound is so wide that 0 would have passed",
};

function checksTable(item) {
  const checks = checksOf(item);
  if (!checks.length) return null;
  const node = table("checks", ["check", ...Object.keys(COLUMNS)], checks.map((check) => [
    [sign(check.status), ` ${check.name}`],
    typeof check.margin === "string" ? check.margin : check.margin > 1 ? multiple(check.margin) : marginGauge(check.margin),
    check.sensitivity?.toExponential(1),
    check.blindShare != null && percent(check.blindShare),
  ]));
  // In a row of their own, since no column is wide enough on a narrow screen.
  [...node.tBodies[0].rows].forEach((row, index) =>
    checks[index]?.remarks && row.after(wholeRow(span("remarks", checks[index].remarks))));
  const meanings = Object.entries(COLUMNS).map(([name, meaning]) => element("li", {}, element("b", {}, name), `: ${meaning}.`));
  return element("div", {}, node, element("ul", { className: "help" }, meanings));
}

// All that is known about an item, below its headline.
function evidence(item) {
  return [
    item.details && element("pre", {}, item.details),
    item.hint?.split("; ").some((clue) => !item.details?.includes(clue)) && element("p", {}, `Likely cause: ${item.hint}`),
    item.warnings && element("pre", { className: "warning" }, item.warnings),
    item.notes && element("pre", {}, item.notes),
    item.stale && element("p", {}, `A known-issues entry still says: ${item.stale}`),
    item.heatmap && heatmap(item.heatmap),
    item.replay ? replayCommand(item) : savedFellow(item),
  ];
}

const linkTo = (item, text = "Link") => element("a", {
  className: "link", href: addressOf({ ...view, ...NO_SELECTION, tab: "", item: item.id }), ariaLabel: `Link to ${item.id}`,
}, text);

function itemRow(item, open = isOpen(item)) {
  const summary = [sign(item.status), span("id", item.id), item.stale && span("tag", "stale"),
    item.partly && span("tag", PARTLY_CHECKED), marginGauge(item.margin, " of its bound")];
  const node = folded("item", summary, () => element("div", { className: "body" },
    element("p", { className: "lead" }, span("reason", item.reason), linkTo(item)), evidence(item), checksTable(item)), open);
  // Not "toggle", which also tells of a row that was drawn open.
  node.firstChild.onclick = () =>
    node.dispatchEvent(new CustomEvent("itemtoggle", { bubbles: true, detail: { item, open: !node.open } }));
  return node;
}

const itemList = (list, draw = (item) => itemRow(item)) =>
  paged(element("div", { className: "items" }), list, draw, 50, { reach: list.findIndex(isOpen) });
