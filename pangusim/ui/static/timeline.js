// The pipeline's timeline, on a canvas: a step has thousands of passes, and must be redrawn as the user types.

const LEFT_PX = 26, AXIS_PX = 22, TICK_SPACING_PX = 90, MAX_HEIGHT_PX = 320, MAX_CANVAS_PX = 16000;
const root = document.getElementById("timeline"), canvas = root.querySelector("canvas");
const zoom = root.querySelector("input"), readout = root.querySelector(".controls span");
let timeline = null, scale = null, isInView = false;

// The smallest of 1, 2 and 5 times a power of ten that is at least `least`.
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= least);
}

export function drawTimeline(latest = timeline) {
  timeline = latest;
  root.hidden = !timeline;
  if (!timeline || !isInView || !root.clientWidth) return;
  const width = Math.min(Math.floor(root.clientWidth * 2 ** zoom.value), MAX_CANVAS_PX / devicePixelRatio);
  const rowPx = Math.min(Math.max(MAX_HEIGHT_PX / 2 / timeline.rows, 15), 30, MAX_HEIGHT_PX / timeline.rows);
  const height = Math.ceil(rowPx * timeline.rows) + AXIS_PX;
  const endS = Math.max(...timeline.activities.map(({ spans }) => spans.reduce((end, span) => Math.max(end, span[2]), 0)));
  scale = { rowPx, pxPerS: (width - LEFT_PX - 2) / endS };
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  canvas.style.width = `${width}px`;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  for (const { colour, spans } of timeline.activities) {
    pen.fillStyle = colour;
    for (const [row, start, end] of spans) {
      const length = (end - start) * scale.pxPerS; // a hairline parts passes that are wide enough to show it
      pen.fillRect(LEFT_PX + start * scale.pxPerS, row * rowPx, length > 4 ? length - 0.5 : length, rowPx * 0.85);
    }
  }
  const style = getComputedStyle(readout);
  Object.assign(pen, { fillStyle: style.color, font: `11px ${style.fontFamily}`, textBaseline: "middle" });
  for (let row = 0; row < timeline.rows; row += Math.ceil(13 / rowPx)) pen.fillText(row, 0, (row + 0.45) * rowPx);
  const stepS = roundStep(TICK_SPACING_PX / scale.pxPerS);
  for (let timeS = 0; timeS * scale.pxPerS < width - LEFT_PX - 40; timeS += stepS) {
    pen.fillRect(LEFT_PX + timeS * scale.pxPerS, height - AXIS_PX, 1, 14);
    pen.fillText(`${Number(timeS.toPrecision(6))} s`, LEFT_PX + timeS * scale.pxPerS + 4, height - 11);
  }
}

new IntersectionObserver((entries) => {
  isInView = entries.at(-1).isIntersecting;
  drawTimeline();
}).observe(root);
zoom.addEventListener("input", () => drawTimeline());
canvas.addEventListener("pointerleave", () => (readout.textContent = ""));
canvas.addEventListener("pointermove", ({ offsetX, offsetY }) => {
  if (!scale) return;
  const row = Math.floor(offsetY / scale.rowPx), timeS = (offsetX - LEFT_PX) / scale.pxPerS;
  if (row >= timeline.rows || timeS < 0) return;
  const doing = timeline.activities.flatMap(({ name, spans }) =>
    spans.filter(([own, start, end]) => own === row && start <= timeS && timeS < end).map((span) => `${name} ${span[3]}`),
  );
  readout.textContent = `Rank ${row} at ${timeS.toFixed(3)} s: ${doing[0] ?? "waiting"}`;
});
