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
const percent = (share) => (share > 0 && share < 0.01 ? "<1%" : `${Math.round(share * 100)}%`);
const multiple = (ratio) => (ratio < 1000 ? `${+ratio.toPrecision(2)}×` : `${ratio.toExponential(0)}×`);
const sign = (status) =>
  element("span", { className: `sign ${status}`, title: status }, STATUSES.includes(status) ? SIGNS[status] : "");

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

const marginGauge = (margin) => margin != null && span("gauge", bar(margin), percent(margin));

// Appends `list` to `parent` a page at a time.
function paged(parent, list, draw, size, wrap = (more) => more) {
  const show = (start) => {
    parent.append(...list.slice(start, start + size).map(draw));
    const left = list.length - start - size;
    if (left <= 0) return;
    const more = wrap(button("more", () => { more.remove(); show(start + size); }, `Show more (${number(left)} left)`));
    parent.append(more);
  };
  show(0);
  return parent;
}

// A disclosure whose body is drawn when it is first opened.
function folded(className, summary, drawBody) {
  const node = element("details", { className }, element("summary", {}, summary));
  node.addEventListener("toggle", () => node.append(drawBody()), { once: true });
  return node;
}

function heatmap({ subject, shape, cells }) {
  if (!Array.isArray(cells) || !cells.every(Array.isArray) || !cells[0]?.length) return null;
  const worst = cells.flat().reduce((most, ratio) => Math.max(most, ratio), 0);
  const grid = element("div", { className: "grid", role: "img", ariaLabel: "Where the errors lie" });
  grid.style.gridTemplate = `repeat(${cells.length}, 1fr) / repeat(${cells[0].length}, 1fr)`;
  grid.style.height = `${Math.min(cells.length * 16, 96)}px`;
  cells.forEach((ratios, row) => ratios.forEach((ratio, column) => {
    if (!(ratio > 1)) return;
    const cell = element("i", { title: `${multiple(ratio)} the bound` });
    cell.style.gridArea = `${row + 1} / ${column + 1}`;
    cell.style.opacity = 0.4 + (0.6 * Math.log(ratio)) / Math.log(worst);
    grid.append(cell);
  }));
  const key = span("key", span("swatch"), "within the bound",
    worst > 1 && [span("swatch ramp"), `1× to ${multiple(worst)} the bound`]);
  const title = printable(`Errors in ${subject ?? "the result"}, shape (${[shape ?? []].flat().join(", ")})`);
  const plot = element("div", { className: "plot" }, grid, lastAxis([shape ?? []].flat()));
  plot.style.maxWidth = `${Math.max(cells[0].length * 36, 180)}px`;
  return element("figure", { className: "heatmap" }, element("figcaption", {}, span("", title), key), plot);
}

const lastAxis = (shape) => shape.at(-1) > 1 && element("div", { className: "axis" },
  span("", "0"), span("", `axis ${shape.length - 1}`), span("", number(shape.at(-1) - 1)));

function replayCommand(command) {
  const code = element("code", {}, command);
  const copy = button("", async () => {
    getSelection().selectAllChildren(code);
    await navigator.clipboard?.writeText(command).then(() => (copy.textContent = "Copied"), () => {});
  }, "Copy");
  return element("div", { className: "replay" }, code, copy);
}

function table(className, header, rows) {
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  const body = paged(element("tbody"), rows, (cells) => row("td", cells), 100, wholeRow);
  return element("table", { className }, element("thead", {}, row("th", header)), body);
}

const wholeRow = (content) => element("tr", {}, element("td", { colSpan: 99 }, content));

function checksTable(item) {
  const rows = checksOf(item).map((check) => [
    [sign(check.status), ` ${check.name}`],
    check.margin > 1 ? multiple(check.margin) : marginGauge(check.margin),
    check.sensitivity?.toExponential(1),
    check.blindShare != null && percent(check.blindShare),
    span("remarks", check.remarks),
  ]);
  const header = ["check", "worst error / bound", "would catch", "zero would pass", ""];
  return rows.length > 0 && table("checks", header, rows);
}

// All that is known about an item, below its headline.
function evidence(item) {
  return [
    item.details && element("pre", {}, item.details),
    item.hint && !item.details?.includes(item.hint) && element("p", {}, `Likely cause: ${item.hint}`),
    item.notes && element("pre", {}, item.notes),
    item.stale && element("p", {}, `A known-issues entry still says: ${item.stale}`),
    item.heatmap && heatmap(item.heatmap),
    item.replay && replayCommand(item.replay),
  ];
}

function itemRow(item) {
  const summary = [sign(item.status), span("id", item.id), item.stale && span("tag", "stale"), marginGauge(item.margin)];
  return folded("item", summary, () => element("div", { className: "body" },
    item.reason && element("p", { className: "reason" }, item.reason), evidence(item), checksTable(item) || null));
}

const itemList = (list) => paged(element("div", { className: "items" }), list, itemRow, 50);
