// The view lives in the URL's fragment, so that it can be linked and outlasts a reload.

const FILTERS = ["text", "target", "dtype", "status"];
// A row or cell of a matrix: its op, its backend and device, and its dtype.
const NO_SELECTION = { op: "", on: "", in: "", item: "" };
const BLANK = { ...Object.fromEntries(FILTERS.map((key) => [key, ""])), tab: "", ...NO_SELECTION };

const view = { ...BLANK };

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  for (const key in BLANK) view[key] = given.get(key) ?? "";
}

const addressOf = (state) => `#${new URLSearchParams(Object.entries(state).filter(([, value]) => value))}`;

// With `replace`, Back passes over this step.
function writeAddress(changes, replace = false) {
  const address = addressOf(Object.assign(view, changes));
  if (address === (location.hash || "#")) return;
  try {
    history[replace ? "replaceState" : "pushState"](null, "", address);
  } catch {
    // A CI server may show the page in a sandbox that has no history. It works without.
  }
}

const isOpen = (item) => item.id === view.item;
