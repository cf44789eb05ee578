const PRINT_WIDTH_PX = 680; // fits A4 and Letter inside the page margins
const MIN_WIDTH_PX = 100; // a hidden page has no width, which Plotly refuses
const charts = [...document.querySelectorAll(".chart")];

for (const chart of charts) {
  const { data, layout } = JSON.parse(chart.nextElementSibling.textContent);
  if (matchMedia("(pointer: coarse)").matches) layout.dragmode = false; // a finger scrolls the page
  layout.width = chart.clientWidth;
  Plotly.newPlot(chart, data, layout, { displayModeBar: false });
}

function fit(width) {
  for (const chart of charts) {
    const wanted = width || chart.clientWidth;
    if (wanted > MIN_WIDTH_PX && wanted !== chart.layout.width) Plotly.relayout(chart, { width: wanted });
  }
}
let printing = false;
addEventListener("resize", () => printing || fit());
addEventListener("beforeprint", () => { printing = true; fit(PRINT_WIDTH_PX); });
addEventListener("afterprint", () => { printing = false; fit(); });

for (const button of document.querySelectorAll(".code button")) {
  button.addEventListener("click", async () => {
    const text = button.nextElementSibling;
    getSelection().selectAllChildren(text);
    try {
      await navigator.clipboard.writeText(text.textContent + "\n");
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected";
    }
  });
}
