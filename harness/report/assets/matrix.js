// The matrix of op by dtype, one for each backend and device.

const selector = (className, selection, onSelect, ...children) =>
  Object.assign(button(className, () => onSelect(selection), ...children), { selection, tabIndex: -1 });

function markSelection(root) {
  for (const node of root.querySelectorAll(".op, .cell")) {
    node.classList.toggle("selected", Object.entries(node.selection).every(([key, value]) => view[key] === value));
  }
}

// A matrix is one stop for the Tab key, and the arrow keys move within it.
function takeArrowKeys(body) {
  let stop = body.querySelector(".op");
  stop.tabIndex = 0;
  body.addEventListener("focusin", ({ target }) => {
    if (!target.selection) return;
    stop.tabIndex = -1;
    (stop = target).tabIndex = 0;
  });
  body.onkeydown = (event) => {
    const here = event.target.closest("th, td");
    const across = [...here.parentElement.cells];
    const down = [...body.rows].map((row) => row.cells[here.cellIndex]);
    const after = (line) => line.slice(line.indexOf(here) + 1);
    const candidates = {
      ArrowRight: after(across), ArrowLeft: after(across.toReversed()), ArrowDown: after(down),
      ArrowUp: after(down.toReversed()), Home: down, End: down.toReversed(),
    }[event.key];
    if (!candidates || event.altKey || event.metaKey) return;
    event.preventDefault();
    candidates.map((cell) => cell?.querySelector("button")).find(Boolean)?.focus();
  };
}

function matrixCell(members, onSelect) {
  if (!members) return element("td");
  const byStatus = groupBy(members, (item) => item.status);
  const statuses = STATUSES.filter((status) => byStatus.has(status));
  const margin = members.reduce((most, item) => Math.max(most, item.margin ?? -1), -1);
  // Only the gravest status is spelled out, so that every dtype fits on the screen.
  const [worst] = statuses;
  const count = span("count-of", `${SIGNS[worst]}${byStatus.get(worst).length}`);
  const total = statuses.length > 1 && span("total", `/${members.length}`);
  const partly = members.filter((item) => item.partly).length;
  const [{ op, target, dtype }] = members;
  const cell = selector(`cell ${worst}`, { op, on: target, in: dtype }, onSelect,
    count, total, partly > 0 && span("partly", "*"), margin >= 0 && bar(margin));
  const tally = statuses.map((status) => `${byStatus.get(status).length} ${inWords(status)}`).join(", ");
  const closest = margin >= 0 ? `; the closest pass used ${percent(margin)} of its bound` : "";
  cell.title = cell.ariaLabel = `${op}, ${dtype}: ${tally}${partly ? `; ${partly} ${PARTLY_CHECKED}` : ""}${closest}`;
  return element("td", {}, cell);
}

function matrix(target, members, onSelect) {
  const present = new Set(members.map((item) => item.dtype));
  const columns = dtypes.filter((dtype) => present.has(dtype));
  const ops = [...groupBy(members, (item) => item.op)].map(([op, list]) => ({ op, list, rank: gravest(list) }));
  ops.sort((a, b) => a.rank - b.rank || (a.op < b.op ? -1 : 1));
  const row = ({ op, list }) => {
    const byDtype = groupBy(list, (item) => item.dtype);
    const name = Object.assign(selector("op", { op, on: target, in: "" }, onSelect, op), { title: op });
    return element("tr", {}, element("th", { scope: "row" }, name), columns.map((dtype) => matrixCell(byDtype.get(dtype), onSelect)));
  };
  const label = (name) => (columns.length > 5 ? name.replace(/(f)loat|(c)omplex|(i)nt/, "$1$2$3") : name);
  const header = element("tr", {},
    ["op", ...columns].map((name) => element("th", { scope: "col", title: name }, label(name))));
  const body = paged(element("tbody"), ops, row, 400, { wrap: wholeRow });
  takeArrowKeys(body);
  return element("div", { className: "matrix" },
    element("h2", {}, target, " ", span("muted", `${counted(ops.length, "op")}, ${counted(members.length, "item")}`)),
    element("table", {}, element("thead", {}, header), body));
}

function matrices(shown, onSelect) {
  const present = new Set(shown.map((item) => item.status));
  const legend = element("p", { className: "legend" },
    STATUSES.filter((status) => present.has(status)).map((status) => span("", sign(status), ` ${inWords(status)}`)),
    shown.some((item) => item.partly) && span("", span("partly", "*"), ` ${PARTLY_CHECKED}`),
    present.has("passed") && span("", bar(0.35), " closest pass to its bound"),
    present.size > 1 && span("", "2/7: of 7 items, 2 have the gravest status"),
    shown.length > 0 && span("keys", "Arrow keys move, Enter opens"));
  const targets = [...groupBy(shown, (item) => item.target)].sort((a, b) => gravest(a[1]) - gravest(b[1]));
  return [legend, ...targets.map(([target, members]) => matrix(target, members, onSelect))];
}
