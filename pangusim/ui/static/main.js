// Wiring: which view is shown, what a change of the scenario refreshes, and what each button does.

import { byId, drawCharts, notify } from "./dom.js";
import { outdateSuggestions, refreshEstimate, refreshSuggestions } from "./estimate.js";
import { focusField, showValues } from "./form.js";
import { address, canRedo, canUndo, onChange, redo, same, settings, state, undo, update } from "./state.js";
import { drawTimeline } from "./timeline.js";
import { download, findBestPlan, load, openFiles, refreshComparison, refreshFront, refreshSweep } from "./tools.js";

const REFRESH_DELAY_MS = 250; // the other views take several estimates, so they wait for a pause in the typing
const phone = matchMedia("(max-width: 860px)");
const refreshers = { estimate: refreshSuggestions, sweep: refreshSweep, compare: refreshComparison };
let refreshTimer;

function redraw() {
  drawCharts();
  drawTimeline();
}

function showView(view) {
  document.body.dataset.view = view;
  for (const tab of document.querySelectorAll("[data-show]")) tab.setAttribute("aria-current", tab.dataset.show === view);
  redraw();
  (view === "search" ? refreshFront : refreshers[view])?.();
}

function showState() {
  showValues();
  byId("undo").disabled = !canUndo();
  byId("redo").disabled = !canRedo();
  byId("pin").disabled = state.pins.length >= settings.maxPins || state.pins.some((pin) => same(pin, state.values));
  byId("pin-count").textContent = state.pins.length || "";
}

onChange((before) => {
  const isEdited = !same(before.values, state.values);
  if (isEdited) refreshEstimate();
  if (isEdited || before.locked !== state.locked) outdateSuggestions();
  if (isEdited) byId("best-plan").replaceChildren();
  showState();
  clearTimeout(refreshTimer);
  refreshTimer = setTimeout(() => refreshers[document.body.dataset.view]?.(), REFRESH_DELAY_MS);
});

// What a button does, by the data attribute that it has.
const actions = {
  show: (view) => {
    showView(view);
    if (phone.matches) scrollTo(0, 0);
  },
  download,
  run: (id) => load("published", { id }),
  trial: (row) => load("trial", { row }),
  values: (json) => update({ values: JSON.parse(json) }),
  unpin: (index) => update({ pins: state.pins.filter((_, place) => place !== Number(index)) }),
  close: (id) => byId(id).replaceChildren(),
  focus: (key) => {
    if (phone.matches) showView("inputs");
    focusField(key);
  },
  open: (key) => {
    byId("file").dataset.key = key;
    byId("file").click();
  },
};

function closeMenus(except) {
  for (const menu of document.querySelectorAll(".menu[open]")) {
    if (menu === except) continue;
    if (menu.contains(document.activeElement)) menu.querySelector("summary").focus();
    menu.open = false;
  }
}

addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  closeMenus(button ? null : target.closest(".menu"));
  for (const [name, value] of Object.entries(button?.dataset ?? {})) actions[name]?.(value);
});

addEventListener("keydown", (event) => {
  if (event.key === "Escape") closeMenus();
  const key = event.key?.toLowerCase(), hasOwnUndo = event.target.matches("input") && !event.target.closest(".field");
  if (!(event.ctrlKey || event.metaKey) || hasOwnUndo || (key !== "z" && key !== "y")) return;
  event.preventDefault();
  (key === "y" || event.shiftKey ? redo : undo)();
});

byId("undo").onclick = undo;
byId("redo").onclick = redo;
byId("find-plan").onclick = findBestPlan;
byId("pin").onclick = () => update({ pins: [...state.pins, state.values] });
byId("dismiss").onclick = () => notify([]);
byId("skip").onclick = () => byId("results").focus();
byId("share").onclick = async () => {
  const where = "It opens this scenario wherever `pangusim ui` runs on the same port.";
  const copied = await navigator.clipboard.writeText(address()).then(() => true, () => false);
  notify(copied ? [`The link is copied. ${where}`] : [`Copy this link. ${where}`, address()]);
};
byId("find-run").oninput = ({ target }) => {
  const words = target.value.toLowerCase().split(/\s+/);
  for (const run of document.querySelectorAll("[data-run]")) {
    run.hidden = !words.every((word) => run.textContent.toLowerCase().includes(word));
  }
};
byId("file").onchange = ({ target }) => {
  openFiles([...target.files], { key: target.dataset.key ?? "" });
  target.value = "";
};

const carriesFiles = (event) => event.dataTransfer.types.includes("Files");
addEventListener("dragover", (event) => {
  if (!carriesFiles(event)) return;
  event.preventDefault();
  document.body.classList.add("is-dropping");
});
addEventListener("dragleave", () => document.body.classList.remove("is-dropping"));
addEventListener("drop", (event) => {
  if (!carriesFiles(event)) return;
  event.preventDefault();
  document.body.classList.remove("is-dropping");
  openFiles([...event.dataTransfer.files]);
});
addEventListener("resize", () => (!phone.matches && document.body.dataset.view === "inputs" ? showView("estimate") : redraw()));

showState();
outdateSuggestions();
refreshEstimate();
if (!location.hash) notify(settings.opening.notes);
showView(document.querySelector('[data-show="search"]') && !location.hash ? "search" : "estimate");
history.replaceState(null, "", address());
