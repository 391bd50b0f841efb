// Moves one cursor across all trend charts by mouse, touch or keyboard, and shows its values.

const KEY_STEPS = {
  ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1,
  PageDown: -10, PageUp: 10, Home: -Infinity, End: Infinity,
};

const parsedPoints = new WeakMap();
// While this is null, the cursor is on the selected reading or else on the last point.
let cursorTimeMs = null;
let lastPointerType = "mouse";

function getPoints(plot) {
  const json = plot.dataset.points;
  if (parsedPoints.get(plot)?.json !== json) {
    const points = JSON.parse(json).map(([x, timeMs, text]) => ({ x, timeMs, text }));
    parsedPoints.set(plot, { json, points });
  }
  return parsedPoints.get(plot).points;
}

function findNearestPoint(plot, field, value) {
  const getDistance = (point) => Math.abs(point[field] - value);
  return getPoints(plot).reduce((a, b) => (getDistance(b) < getDistance(a) ? b : a));
}

function getCursorPoint(plot) {
  const timeMs = cursorTimeMs ?? plot.dataset.selectedMs;
  return timeMs ? findNearestPoint(plot, "timeMs", Number(timeMs)) : getPoints(plot).at(-1);
}

function getPatternLink(plot) {
  return plot.closest(".chart").querySelector(".pattern-link");
}

export function resetCursor() {
  cursorTimeMs = null;
}

export function renderCursor() {
  for (const plot of document.querySelectorAll("[data-points]")) {
    const point = getCursorPoint(plot);
    const text = `${new Date(point.timeMs).toISOString().slice(0, 19).replace("T", " ")} · ${point.text}`;
    plot.closest(".chart").querySelector(".readout").textContent = text;
    plot.setAttribute("aria-valuenow", point.x);
    plot.setAttribute("aria-valuetext", text);
    for (const name of ["x1", "x2"]) plot.querySelector(".cursor").setAttribute(name, `${point.x}%`);
    const link = getPatternLink(plot);
    const url = new URL(link.href);
    url.searchParams.set("at", point.timeMs);
    link.href = url;
  }
}

function moveCursor(point) {
  cursorTimeMs = point.timeMs;
  renderCursor();
}

function followPointer(event) {
  lastPointerType = event.pointerType;
  const plot = event.target.closest?.("[data-points]");
  if (!plot) return;
  const { left, width } = plot.querySelector(".area").getBoundingClientRect();
  moveCursor(findNearestPoint(plot, "x", (100 * (event.clientX - left)) / width));
}

document.addEventListener("pointerdown", followPointer);
document.addEventListener("pointermove", followPointer);

// A tap only shows the values. Touch has no hover, so there would be no other way to read them.
document.addEventListener("click", (event) => {
  const plot = event.target.closest("[data-points]");
  if (plot && lastPointerType === "mouse") getPatternLink(plot).click();
});

document.addEventListener("keydown", (event) => {
  const plot = event.target.closest?.("[data-points]");
  if (!plot || event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.key === "Enter") getPatternLink(plot).click();
  if (!(event.key in KEY_STEPS)) return;
  event.preventDefault();
  const points = getPoints(plot);
  const index = points.indexOf(getCursorPoint(plot)) + KEY_STEPS[event.key];
  moveCursor(points[Math.min(Math.max(index, 0), points.length - 1)]);
  plot.closest(".chart").scrollIntoView({ block: "nearest" });
});
