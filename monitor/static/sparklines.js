// Sparklines are fetched only for rendered rows, so their cost is independent of the symbol count.
import { buildApiUrl, fetchJson, requestRender } from "./api.js";
import { createSvgElement } from "./dom.js";

const REFETCH_DELAY_MS = 400;
// Keeps the URL short enough for any proxy, even with long symbols.
const SYMBOLS_PER_REQUEST = 16;
const MIN_RELATIVE_RANGE = 0.25;
const [WIDTH, HEIGHT] = [88, 22];

// Maps a symbol to its points and the row they were fetched for. Each record is a new row object, even if its timestamp
// is unchanged.
const sparklineCache = new Map();
let isBusy = false;

export const createSparkline = ({ name }) =>
  createSvgElement(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, "aria-hidden": true },
    createSvgElement("polyline", { points: sparklineCache.get(name)?.points }),
  );

function formatPoints(values) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  // The minimum range makes a nearly constant forecast look flat.
  const range = Math.max(high - low, high * MIN_RELATIVE_RANGE);
  const points = values.map((value, index) => [
    (index / (values.length - 1 || 1)) * WIDTH,
    HEIGHT * (0.5 - (value - (low + high) / 2) / range),
  ]);
  return points.map((point) => point.map((coordinate) => coordinate.toFixed(1))).join(" ");
}

export async function refreshSparklines(rows) {
  const outdatedRows = rows.filter((row) => sparklineCache.get(row.name)?.row !== row);
  if (isBusy || !outdatedRows.length) return;
  isBusy = true;
  while (outdatedRows.length) {
    const batch = outdatedRows.splice(0, SYMBOLS_PER_REQUEST);
    const series = await fetchJson(
      buildApiUrl(
        "sparklines",
        "symbol",
        batch.map((row) => row.name),
      ),
    ).catch(() => null);
    // After a failed request the sparkline is cleared, and requested again.
    batch.forEach((row, index) =>
      sparklineCache.set(row.name, series ? { row, points: formatPoints(series[index]) } : {}),
    );
  }
  requestRender();
  setTimeout(() => ((isBusy = false), requestRender()), REFETCH_DELAY_MS);
}
