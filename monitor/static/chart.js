// The line and band chart of the detail pages.
import { createElement, createSvgElement, patchChildren } from "./dom.js";

// Sizes are in em, so that a chart scales with the font size.
const [HEIGHT_EM, CHARACTER_WIDTH_EM] = [17, 0.64];
const PENDING_LABEL = "outcome not known";
const KEY_STEPS = { ArrowLeft: -1, ArrowRight: 1 };

/** Return round axis ticks that cover `low` to `high`, and the number of decimals that distinguishes them. */
function computeTicks(low, high) {
  const minStep = (high - low || Math.abs(high) / 100 || 1) / 4;
  const power = 10 ** Math.floor(Math.log10(minStep));
  const step = power * [1, 2, 5, 10].find((size) => size * power >= minStep);
  const first = Math.floor(low / step);
  const length = Math.max(Math.ceil(high / step) - first, 1) + 1;
  return {
    ticks: Array.from({ length }, (_, index) => (first + index) * step),
    decimals: -Math.floor(Math.log10(step)),
  };
}

/** Return the runs of consecutive indices at which `values` is not null. */
function findNonNullRuns(values) {
  const runs = [];
  values.forEach((value, index) => {
    if (value == null) return;
    if (values[index - 1] == null) runs.push([]);
    runs.at(-1).push(index);
  });
  return runs;
}

function createSeriesShapes({ kind, values, upper, dots }, scaleX, scaleY) {
  const formatPoints = (run, heights) =>
    run.map((index) => `${scaleX(index).toFixed(1)},${scaleY(heights[index]).toFixed(1)}`).join(" ");
  const runs = findNonNullRuns(values);
  if (upper) {
    const formatOutline = (run) => `${formatPoints(run, values)} ${formatPoints(run.toReversed(), upper)}`;
    return runs.map((run) => createSvgElement("polygon", { class: kind, points: formatOutline(run) }));
  }
  const markerIndices = runs.filter((run) => dots || run.length === 1).flat();
  return [
    ...(dots === "only" ? [] : runs).map((run) =>
      createSvgElement("polyline", { class: kind, points: formatPoints(run, values) }),
    ),
    ...markerIndices.map((index) =>
      createSvgElement("circle", { class: kind, cx: scaleX(index), cy: scaleY(values[index]), r: 3.5 }),
    ),
  ];
}

/**
 * An SVG chart of `series` over evenly spaced `labels`, with a cursor moved by mouse, touch or the arrow keys.
 *
 * A series has a `label`, a `kind` (CSS class) and `values`. `upper` makes it a band, `dots` adds point markers, and
 * `legendTexts` replaces its values in the legend. The plot is shaded from `pendingStartIndex` on. Without a cursor,
 * the legend shows the values at `defaultIndex`, which defaults to the last index.
 */
export class Chart {
  // Stored as a label rather than an index, so that the cursor stays on its bar when new bars arrive.
  #cursorLabel = null;

  constructor(container) {
    this.legend = createElement("div", { class: "legend" });
    this.svgElement = createSvgElement("svg", { role: "img", tabindex: 0 });
    container.append(this.svgElement, this.legend);
    const handlePointer = ({ clientX }) =>
      this.#moveCursor(this.getIndexAtPixel(clientX - this.svgElement.getBoundingClientRect().left));
    this.svgElement.addEventListener("pointerdown", handlePointer);
    this.svgElement.addEventListener("pointermove", handlePointer);
    this.svgElement.addEventListener(
      "pointerleave",
      ({ pointerType }) => pointerType === "mouse" && this.#moveCursor(null),
    );
    this.svgElement.addEventListener(
      "keydown",
      ({ key }) => key in KEY_STEPS && this.#moveCursor(this.#getCursorIndex() + KEY_STEPS[key]),
    );
  }

  render(plot) {
    this.plot = plot;
    const { labels, series, formatTick, pendingStartIndex } = plot;
    const plottedValues = series
      .flatMap(({ values, upper }) => [...values, ...(upper ?? [])])
      .filter((item) => item != null);
    const { ticks, decimals } = computeTicks(Math.min(...plottedValues), Math.max(...plottedValues));
    const tickLabels = ticks.map((tick) => formatTick(tick, decimals));
    const em = parseFloat(getComputedStyle(this.svgElement).fontSize);
    const estimateTextWidth = (...texts) => Math.max(...texts.map((item) => item.length)) * CHARACTER_WIDTH_EM * em;
    const width = this.svgElement.parentNode.clientWidth;
    const [left, right, top, bottom] = [
      estimateTextWidth(...tickLabels) + em,
      width - em / 2,
      em,
      (HEIGHT_EM - 2) * em,
    ];
    const lastIndex = labels.length - 1;
    const scaleX = (index) => left + (index / (lastIndex || 1)) * (right - left);
    const scaleY = (value) => bottom - ((value - ticks[0]) / (ticks.at(-1) - ticks[0])) * (bottom - top);
    const createText = (x, y, anchor, content) => createSvgElement("text", { x, y, "text-anchor": anchor }, content);
    Object.assign(this, {
      scaleX,
      getIndexAtPixel: (pixels) => Math.round(((pixels - left) / (right - left)) * lastIndex),
    });

    const labelWidth = estimateTextWidth(...labels);
    const labelStride = Math.ceil((labelWidth * 1.5 + em / 2) / (scaleX(1) - scaleX(0)));
    const getTextAnchor = (index) =>
      scaleX(index) < labelWidth / 2 ? "start" : width - scaleX(index) < labelWidth / 2 ? "end" : "middle";
    const pendingWidth = pendingStartIndex < lastIndex ? right - scaleX(pendingStartIndex) : 0;
    this.svgElement.setAttribute("height", HEIGHT_EM * em);
    this.svgElement.ariaLabel = series.map((item) => item.label).join(", ");
    patchChildren(
      this.svgElement,
      pendingWidth > 0 &&
        createSvgElement("rect", { x: right - pendingWidth, y: top, width: pendingWidth, height: bottom - top }),
      pendingWidth > estimateTextWidth(PENDING_LABEL) + em &&
        createText(right - em / 2, top + 1.3 * em, "end", PENDING_LABEL),
      ticks.map((tick) => createSvgElement("line", { x1: left, x2: right, y1: scaleY(tick), y2: scaleY(tick) })),
      ticks.map((tick, index) => createText(left - em / 2, scaleY(tick) + em / 3, "end", tickLabels[index])),
      labels.map(
        (label, index) =>
          index % labelStride === 0 && createText(scaleX(index), (HEIGHT_EM - 0.4) * em, getTextAnchor(index), label),
      ),
      series.flatMap((item) => createSeriesShapes(item, scaleX, scaleY)),
      createSvgElement("line", { class: "cursor", y1: top, y2: bottom }),
    );
    this.#renderLegend();
  }

  #getCursorIndex() {
    const { labels, defaultIndex = labels.length - 1 } = this.plot;
    return labels.includes(this.#cursorLabel) ? labels.lastIndexOf(this.#cursorLabel) : defaultIndex;
  }

  #moveCursor(index) {
    const { labels } = this.plot;
    this.#cursorLabel = index == null ? null : labels[Math.min(Math.max(index, 0), labels.length - 1)];
    this.#renderLegend();
  }

  #renderLegend() {
    const { labels, series, format } = this.plot;
    const index = this.#getCursorIndex();
    const formatLegendValue = ({ values, upper, legendTexts }) =>
      values[index] == null
        ? ""
        : (legendTexts?.[index] ?? format(values[index]) + (upper ? ` to ${format(upper[index])}` : ""));
    const createLegendEntry = (item) =>
      createElement(
        "span",
        { class: `key ${item.kind}` },
        item.label,
        " ",
        createElement("b", {}, formatLegendValue(item)),
      );
    patchChildren(this.legend, createElement("b", {}, labels[index]), series.toReversed().map(createLegendEntry));
    this.svgElement.lastChild.setAttribute("transform", `translate(${this.scaleX(index)})`);
    this.svgElement.lastChild.classList.toggle("visible", labels[index] === this.#cursorLabel);
  }
}
