// Putting answers on the page. HTML comes only from the server's escaping templates; all else is set as text.

const MIN_WIDTH_PX = 100; // a hidden chart has no width, which Plotly refuses

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Text in which `backticks` mark code.
export const prose = (text) => text.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));

export function problemText({ place, key, message, remedy }) {
  return [[place, key, message].filter(Boolean).join(": "), remedy].filter(Boolean).join("; ");
}

const warnings = (problems) => problems.map((one) => element("p", { className: "warning" }, ...prose(problemText(one))));

let plotlyLoaded; // the first view has no Plotly chart, so it does not wait for that large script

// Draw each chart that is in view and whose figure or width has changed.
export async function drawCharts() {
  if (!document.querySelector(".chart")) return;
  await (plotlyLoaded ??= new Promise((onload) => document.head.append(element("script", { src: "/plotly.js", onload }))));
  for (const chart of document.querySelectorAll(".chart")) {
    const source = chart.nextElementSibling.textContent, width = chart.clientWidth;
    if (width < MIN_WIDTH_PX || (chart.drawn?.source === source && chart.drawn.width === width)) continue;
    chart.drawn = { source, width };
    const { data, layout } = JSON.parse(source);
    if (matchMedia("(pointer: coarse)").matches) layout.dragmode = false; // a finger scrolls the page
    for (const axis of [layout.xaxis, layout.yaxis]) axis.exponentformat = "B";
    Plotly.react(chart, data, { ...layout, width }, { displayModeBar: false });
  }
}

// Give elements new content, by id. Charts are reused, which is quicker, and what was unfolded stays so.
export function fill(htmlById) {
  for (const [id, html] of Object.entries(htmlById)) {
    const slot = byId(id), hadFocus = slot.contains(document.activeElement);
    const charts = [...slot.querySelectorAll(".chart")];
    const unfolded = [...slot.querySelectorAll("details")].map((details) => details.open);
    slot.innerHTML = html;
    slot.querySelectorAll("details").forEach((details, index) => (details.open = unfolded[index] ?? false));
    for (const chart of slot.querySelectorAll(".chart")) {
      const reused = charts.shift();
      reused?.setAttribute("aria-label", chart.getAttribute("aria-label"));
      if (reused) chart.replaceWith(reused);
    }
    for (const chart of charts) if (chart.drawn) Plotly.purge(chart);
    if (hadFocus) Object.assign(slot, { tabIndex: -1 }).focus({ preventScroll: true });
  }
}

// Show an answer's content, or else its problems in the element `id`.
export async function show(id, answer) {
  if (!answer) return;
  if (answer.html) fill(answer.html);
  else byId(id).replaceChildren(...warnings(answer.problems));
  byId(id).classList.remove("outdated");
  await drawCharts();
}

export function notify(notes, problems = []) {
  const lines = [...notes, ...problems.map(problemText)];
  byId("notice-text").replaceChildren(...lines.map((line) => element("p", {}, ...prose(line))));
  byId("notice").className = problems.length ? "refused" : "";
  byId("notice").hidden = !notes.length && !problems.length;
  byId("import-again").hidden = true;
  if (problems.length) byId("notice").scrollIntoView({ block: "nearest" });
}
