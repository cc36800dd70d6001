// Which items the filters let through.

const PARTLY_CHECKED = "partly checked";
const DTYPE_ALIASES = { half: "float16", float: "float32", double: "float64" };
const opNames = new Set(items.map((item) => item.op.toLowerCase()));

// For bf16, fp32, i64 and the like.
function dtypeNamed(term) {
  if (Object.hasOwn(DTYPE_ALIASES, term) && !opNames.has(term)) return dtypeNamed(DTYPE_ALIASES[term]);
  const name = term.replace(/^(b?)fp?(?=\d)/, "$1float").replace(/^(u?)i(?=\d)/, "$1int").replace(/^c(?=\d)/, "complex");
  return dtypes.includes(name) ? name : null;
}

function searchText(item) {
  item.search ??= [
    item.id, item.reason, item.details, item.stale, item.notes, item.warnings, item.allowances,
    ...(item.omissions ?? []).map(({ title }) => title),
  ].join(" ").toLowerCase();
  return item.search;
}

// A term is a dtype, a whole word of a message, or a part of an id. An op's name is never a mere part.
function matcher(term) {
  const dtype = dtypeNamed(term);
  if (dtype) return (item) => item.dtype === dtype;
  const word = new RegExp(`(?<![a-z0-9])${term.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")}(?![a-z0-9])`);
  return (item) => word.test(searchText(item)) || (!opNames.has(term) && item.id.toLowerCase().includes(term));
}

// What the status filter finds an item by.
function labelsOf(item) {
  item.labels ??= [
    item.status, item.stale && "stale", item.partly && PARTLY_CHECKED,
    ...(item.omissions ?? []).map(({ kind }) => kind),
  ].filter(Boolean);
  return item.labels;
}

function filterFor({ text, target, dtype, status }) {
  const matchers = text.toLowerCase().split(/\s+/).filter(Boolean).map(matcher);
  return (item) =>
    (!target || item.target === target) && (!dtype || item.dtype === dtype)
    && (!status || labelsOf(item).includes(status)) && matchers.every((matches) => matches(item));
}
