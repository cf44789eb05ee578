// The fields of the scenario.

import { byId, element, problemText, prose } from "./dom.js";
import { edit, state, update } from "./state.js";

export const fields = new Map([...document.querySelectorAll(".field")].map((field) => [field.dataset.key, field]));
const controlOf = (key) => byId(`field-${key}`);
let inEffect = {}; // the value of every key in the latest estimate, given or not

export const textInEffect = (key) => state.values[key] ?? inEffect[key] ?? "";
export const optionsOf = (key) =>
  [...fields.get(key).querySelectorAll("select option, .chips input")].map((one) => one.value).filter(Boolean);

export function showValues(latest = inEffect) {
  inEffect = latest;
  for (const [key, field] of fields) {
    const control = controlOf(key), text = state.values[key] ?? "", fallback = text ? "" : (inEffect[key] ?? "");
    if (control.matches(".chips")) {
      const names = text.split(/[^\w]+/);
      for (const box of control.querySelectorAll("input")) box.checked = names.includes(box.value);
    } else if (control.matches("select")) {
      if (text && !optionsOf(key).includes(text)) control.add(new Option(text)); // an upload, or a link's mistake
      const label = key === "model" ? "own keys" : fallback || "default";
      if (control.options[0].text !== label) control.options[0].text = label;
      if (control.value !== text) control.value = text;
    } else {
      if (control.value !== text) control.value = text;
      if (control.placeholder !== fallback) control.placeholder = fallback;
    }
    field.classList.toggle("is-given", text !== "");
    field.querySelector("[aria-pressed]")?.setAttribute("aria-pressed", state.locked.includes(key));
  }
  for (const more of document.querySelectorAll(".group details")) {
    const given = more.querySelectorAll(".is-given").length;
    more.querySelector(".given").textContent = given ? `(${given} set)` : "";
  }
}

// The field that a problem belongs to. One with an entry of a list belongs to the list.
export function fieldKey(key) {
  while (key && !fields.has(key)) key = key.split(".").slice(0, -1).join(".");
  return key;
}

export function showProblems(problems) {
  for (const field of document.querySelectorAll(".field.is-wrong")) {
    field.classList.remove("is-wrong");
    field.querySelector(".problem").replaceChildren();
    controlOf(field.dataset.key).removeAttribute("aria-invalid");
  }
  for (const problem of problems) {
    const key = fieldKey(problem.key), field = fields.get(key);
    if (!field) continue;
    field.classList.add("is-wrong");
    field.closest("details")?.setAttribute("open", "");
    controlOf(key).setAttribute("aria-invalid", "true");
    const text = problemText({ ...problem, place: "", key: key === problem.key ? "" : problem.key });
    field.querySelector(".problem").append(element("span", {}, ...prose(text)));
  }
}

export function focusField(key) {
  const control = controlOf(fieldKey(key));
  if (!control) return;
  byId("find-key").value = "";
  findKeys();
  control.closest("details")?.setAttribute("open", "");
  (control.querySelector("input") ?? control).focus();
}

function findKeys() {
  const words = byId("find-key").value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const [key, field] of fields) {
    const text = `${key} ${field.querySelector(".label").textContent} ${field.querySelector(".help").textContent}`;
    field.hidden = !words.every((word) => text.toLowerCase().includes(word));
  }
  if (words.length || byId("form").classList.contains("is-filtered")) {
    for (const more of document.querySelectorAll(".group details")) more.open = words.length > 0;
  }
  byId("form").classList.toggle("is-filtered", words.length > 0);
}

function chosenNames(changed) {
  const boxes = [...changed.closest(".chips").querySelectorAll("input:checked")];
  const kept = boxes.filter((box) => box === changed || !("alone" in box.dataset || "alone" in changed.dataset));
  return kept.map((box) => box.value).join(", ") || "none";
}

// Keep the preset's shape, as the model's own keys.
function leavePreset() {
  const shape = Object.entries(inEffect).filter(([key]) => key.startsWith("model.") && key !== "model.name");
  update({ values: { ...Object.fromEntries(shape), ...state.values, model: "" } });
}

function showHelp({ target }) {
  const field = target.closest(".field");
  if (!field) return;
  const help = field.querySelector(".help").cloneNode(true).childNodes;
  byId("help").replaceChildren(element("b", {}, field.dataset.key), " ", ...help);
}

const form = byId("form");
form.addEventListener("input", ({ target }) => {
  const key = target.closest(".field").dataset.key;
  if (target.type === "checkbox") edit(key, chosenNames(target));
  else if (key === "model" && !target.value) leavePreset();
  else edit(key, target.value, target.type === "text");
});
form.addEventListener("keydown", (event) => {
  const factor = { ArrowUp: 2, ArrowDown: 0.5 }[event.key], key = event.target.closest(".integer")?.dataset.key;
  if (!factor || event.repeat || !key || !event.target.matches("input") || !/^\d+$/.test(textInEffect(key))) return;
  event.preventDefault();
  edit(key, String(Math.max(1, Math.floor(textInEffect(key) * factor))));
});
form.addEventListener("click", ({ target }) => {
  const key = target.closest("[aria-pressed]")?.closest(".field").dataset.key;
  if (!key) return;
  if (state.locked.includes(key)) update({ locked: state.locked.filter((other) => other !== key) });
  else update({ locked: [...state.locked, key], values: { ...state.values, [key]: textInEffect(key) } });
});
form.addEventListener("focusin", showHelp);
form.addEventListener("mouseover", showHelp);
byId("find-key").addEventListener("input", findKeys);
