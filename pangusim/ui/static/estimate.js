// The results that follow each edit.

import { byId, element, fill, problemText, prose, show } from "./dom.js";
import { fieldKey, showProblems, showValues } from "./form.js";
import { ask, cancel } from "./server.js";
import { edit, state } from "./state.js";
import { drawTimeline } from "./timeline.js";

const SUGGESTION_DELAY_MS = 500; // suggestions take dozens of estimates, so they wait for a pause
const SMALLEST_CHANGE = 0.0005;
let suggestionTimer, hasResult = false;

const tiles = () => [...document.querySelectorAll("[data-measure]")];

// Mark each headline with how far the latest edit moved it.
function showChanges(before) {
  for (const tile of tiles()) {
    const change = tile.dataset.value / before.get(tile.dataset.measure) - 1;
    if (!tile.dataset.value || !Number.isFinite(change) || Math.abs(change) < SMALLEST_CHANGE) continue;
    const mark = tile.querySelector(".change");
    mark.textContent = change.toLocaleString("en", { style: "percent", signDisplay: "always", maximumFractionDigits: 1 });
    mark.classList.add("gain", change * tile.dataset.better > 0 ? "up" : "down");
  }
}

// The next result is of another scenario, and is not to be compared with this one.
export function forgetHeadlines() {
  for (const tile of tiles()) tile.dataset.previous = "";
}

function problemLine(problem) {
  const line = element("li", {}), isAtField = fieldKey(problem.key) !== "";
  if (isAtField) {
    const link = element("button", { type: "button", className: "link" }, problem.key);
    link.dataset.focus = problem.key;
    line.append(link, ": ");
  }
  line.append(...prose(problemText(isAtField ? { ...problem, key: "" } : problem)));
  if (problem.key in state.values && fieldKey(problem.key) !== problem.key) {
    line.append(" ", element("button", { type: "button", onclick: () => edit(problem.key, "") }, "Remove it"));
  }
  return line;
}

function showStale(problems) {
  const heading = hasResult ? "Stale: the results are from before this edit." : "There is no estimate yet.";
  byId("stale").replaceChildren(element("b", {}, heading), element("ul", {}, ...problems.map(problemLine)));
  if (problems.some(({ key }) => key.startsWith("plan."))) {
    const onclick = () => byId("find-plan").click();
    byId("stale").prepend(element("button", { type: "button", onclick }, "Find a plan that works"));
  }
  if (!hasResult) byId("headlines").replaceChildren();
}

export function refreshSuggestions() {
  clearTimeout(suggestionTimer);
  const slot = byId("suggestions");
  if (!slot.classList.contains("outdated") || !slot.offsetParent || document.body.matches(".is-stale, .is-waiting")) return;
  suggestionTimer = setTimeout(async () => {
    const answer = await ask("suggestions");
    show("suggestions", answer);
    if (answer) slot.inert = false;
  }, SUGGESTION_DELAY_MS);
}

export function outdateSuggestions() {
  clearTimeout(suggestionTimer);
  cancel("suggestions");
  const slot = byId("suggestions");
  if (slot.contains(document.activeElement)) Object.assign(slot.parentElement, { tabIndex: -1 }).focus({ preventScroll: true });
  slot.classList.add("outdated");
  slot.inert = true; // applying one now would take back the edit
}

export async function refreshEstimate() {
  document.body.classList.add("is-waiting");
  const answer = await ask("estimate");
  if (!answer) return;
  showProblems(answer.problems);
  byId("stale").hidden = Boolean(answer.html);
  document.body.classList.toggle("is-stale", !answer.html);
  if (answer.html) {
    const before = new Map(tiles().map((tile) => [tile.dataset.measure, tile.dataset.previous ?? tile.dataset.value]));
    fill(answer.html);
    showChanges(before);
    showValues(answer.in_effect);
    drawTimeline(answer.timeline);
    const [rate, mfu, memory] = tiles().map((tile) => tile.querySelector(".value").textContent);
    byId("glance").textContent = `${rate} tokens/s · ${mfu} MFU · ${memory}`;
    document.title = `${byId("headlines").querySelector("h1").textContent} · pangusim`;
    hasResult = true;
  } else {
    showStale(answer.problems);
  }
  document.body.classList.remove("is-waiting");
  refreshSuggestions();
}
