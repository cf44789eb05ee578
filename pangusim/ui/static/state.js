// The scenario that is being edited. It lives in the page's address, and its history here.

export const settings = JSON.parse(document.getElementById("settings").textContent);
const TYPING_MS = 1500; // edits to one field that follow each other this closely are undone together

// `values` has the text of each field by its dotted key, `locked` lists plan keys, and `pins` lists earlier `values`.
export let state = fromAddress() ?? { values: settings.opening.values, locked: [], pins: [] };
const past = [], future = [], listeners = [];
let typing = { key: null, time: 0 };

function fromAddress() {
  const entries = [...new URLSearchParams(location.hash.slice(1))];
  if (!entries.length) return null;
  const all = (wanted) => entries.filter(([key]) => key === wanted).map(([, text]) => text);
  return {
    values: Object.fromEntries(entries.filter(([key]) => key !== "lock" && key !== "pin")),
    locked: all("lock"),
    pins: all("pin").slice(0, settings.maxPins).map((text) => Object.fromEntries(new URLSearchParams(text))),
  };
}

export function address() {
  const query = new URLSearchParams(state.values);
  for (const key of state.locked) query.append("lock", key);
  for (const pin of state.pins) query.append("pin", new URLSearchParams(pin));
  return `${location.origin}/#${query}`;
}

export function same(one, other) {
  const keys = Object.keys(one);
  return keys.length === Object.keys(other).length && keys.every((key) => one[key] === other[key]);
}

function moveTo(next) {
  const before = state;
  state = next;
  for (const listener of listeners) listener(before);
  history.replaceState(null, "", address());
}

export function onChange(listener) {
  listeners.push(listener);
}

// Replace parts of the state, as one step of the history. `typedKey` names the field that is being typed into.
export function update(parts, typedKey = null) {
  const next = { ...state, ...parts };
  next.values = Object.fromEntries(Object.entries(next.values).filter(([, text]) => text !== ""));
  if (JSON.stringify(next) === JSON.stringify(state)) return;
  if (!typedKey || typedKey !== typing.key || performance.now() - typing.time > TYPING_MS) past.push(state);
  typing = { key: typedKey, time: performance.now() };
  future.length = 0;
  moveTo(next);
}

// Set one key, and clear what that outdates, as `edited` in values.py does.
export function edit(key, text, isTyped = false) {
  const values = { ...state.values, [key]: text };
  if (key === "model") for (const other in values) if (other.startsWith("model.")) delete values[other];
  if (settings.layoutDependsOn.includes(key) && !state.locked.includes("plan.layout")) delete values["plan.layout"];
  update({ values }, isTyped ? key : null);
}

function travel(from, to) {
  if (!from.length) return;
  to.push(state);
  typing.key = null;
  moveTo(from.pop());
}

export const undo = () => travel(past, future);
export const redo = () => travel(future, past);
export const canUndo = () => past.length > 0;
export const canRedo = () => future.length > 0;

addEventListener("hashchange", () => update(fromAddress() ?? { values: settings.opening.values }));
