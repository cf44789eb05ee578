// What the user starts with a button: the plan search, sweeps, the comparison, the search's front, and files.

import { byId, element, notify, show } from "./dom.js";
import { forgetHeadlines } from "./estimate.js";
import { fields, optionsOf, textInEffect } from "./form.js";
import { ask, askWithProgress, cancel } from "./server.js";
import { same, state, update } from "./state.js";

const optionsIn = (form) => Object.fromEntries(new FormData(form));

export async function findBestPlan() {
  const { values, locked } = state;
  byId("best-plan").replaceChildren();
  const searching = askWithProgress("best-plan", "best-plan", "Searching plans. You can go on editing.");
  byId("best-plan-job").scrollIntoView({ block: "nearest" });
  const answer = await searching;
  const isCurrent = same(values, state.values) && String(locked) === String(state.locked);
  if (answer?.values && isCurrent) update({ values: answer.values });
  show("best-plan", answer);
  if (answer?.values) [byId("plan-applied").hidden, byId("plan-outdated").hidden] = [!isCurrent, isCurrent];
}

const sweepForm = byId("sweep-form");
let swept = null; // the fields that the sweep in view started from

// Offer every name of a key that has names, and otherwise sizes around the present one.
export function proposeSweep() {
  const key = sweepForm.elements.key.value, text = textInEffect(key);
  const [, number, unit] = text.match(/^([\d.]+)\s*([a-z]*)$/i) ?? [];
  let values = optionsOf(key);
  if (!values.length && Number(number)) {
    const sizes = [0.25, 0.5, 1, 2, 4].map((factor) => number * factor);
    const needsWhole = fields.get(key).matches(".integer") && !unit;
    values = sizes.filter((size) => !needsWhole || Number.isInteger(size)).map((size) => size + unit);
  }
  sweepForm.elements.values.value = values.join(", ");
}

export async function sweep() {
  swept = state.values;
  const answer = await askWithProgress("sweep", "sweep", "Sweeping", { options: optionsIn(sweepForm) });
  show("sweep", answer);
  if (answer) byId("sweep-outdated").hidden = same(swept, state.values);
}

// A sweep under the present plan is quick, so it follows the edits. One that searches plans waits to be asked.
export function refreshSweep() {
  if (!swept) proposeSweep();
  if (swept && same(swept, state.values)) return;
  if (sweepForm.elements.replan.checked) byId("sweep-outdated").hidden = !byId("sweep").hasChildNodes();
  else sweep();
}

sweepForm.addEventListener("submit", (event) => { event.preventDefault(); sweep(); });
sweepForm.elements.key.addEventListener("change", () => {
  proposeSweep();
  if (!sweepForm.elements.replan.checked && sweepForm.elements.values.value) sweep();
});

export async function refreshComparison() {
  byId("no-pins").hidden = state.pins.length > 0;
  byId("compare").classList.add("outdated");
  if (state.pins.length) return show("compare", await ask("compare"));
  cancel("compare");
  byId("compare").replaceChildren();
}

export async function refreshFront() {
  const answer = await ask("front", { options: optionsIn(byId("front-filters")) });
  await show("front", answer);
  const chart = byId("front").querySelector(".chart");
  if (!answer?.html || !chart?.on) return;
  chart.removeAllListeners("plotly_click");
  chart.on("plotly_click", ({ points: [{ curveNumber, pointNumber }] }) => {
    load("trial", { row: String(answer.rows[curveNumber][pointNumber]) });
  });
}

byId("front-filters").addEventListener("input", refreshFront);
byId("front-filters").addEventListener("submit", (event) => event.preventDefault());

// Move to the scenario in an answer. The tokens to train are not a part of one, so they stay.
function adopt(answer) {
  if (!answer) return;
  if (answer.values) {
    forgetHeadlines();
    update({ values: { tokens: state.values.tokens ?? "", ...answer.values } });
  }
  notify(answer.notes ?? [], answer.problems);
}

export const load = async (task, options) => adopt(await ask(task, { options }));

export async function openFiles(files, options = {}) {
  if (!files.length) return;
  const answer = await askWithProgress("file", "upload", `Opening ${files[0].name}`, { options, files });
  adopt(answer);
  const form = byId("import-again");
  form.hidden = !answer?.asks_for_cluster;
  form.onsubmit = (event) => { event.preventDefault(); openFiles(files, optionsIn(form)); };
}

export async function download(kind) {
  const answer = await askWithProgress("file", "download", "Writing the file", { options: { kind } });
  if (!answer) return;
  if (answer.problems) return notify(["Nothing was downloaded."], answer.problems);
  const link = element("a", { download: answer.name, href: URL.createObjectURL(new Blob([answer.text])) });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  notify(answer.notes ?? []);
}
