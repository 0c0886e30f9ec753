// UI components that several pages share.
import { createElement, createSvgElement } from "./dom.js";

const formatClampedPercent = (value) => `${(Math.min(Math.max(value ?? 0, 0), 1) * 100).toFixed(1)}%`;

/** Create a bar filled from `from` to `to`, with a line at `markerPosition`. All three range from 0 to 1. */
export const createMeter = (to, { from = 0, markerPosition } = {}) =>
  createSvgElement(
    "svg",
    { class: "meter", "aria-hidden": true },
    createSvgElement("rect", { class: "track", width: "100%" }),
    createSvgElement("rect", {
      x: formatClampedPercent(Math.min(from, to)),
      width: formatClampedPercent(Math.abs(Math.min(to, 1) - from)),
    }),
    markerPosition != null &&
      createSvgElement("line", {
        x1: formatClampedPercent(markerPosition),
        x2: formatClampedPercent(markerPosition),
        y2: "100%",
      }),
  );

/** Create a bar from the center, leftward for a negative `value`, that is full at `maxMagnitude`. */
export const createSignedMeter = (value, maxMagnitude) =>
  createMeter(0.5 + value / (2 * maxMagnitude), { from: 0.5, markerPosition: 0.5 });

export const createGauge = (bar, text, level = "") =>
  createElement("span", { class: `gauge ${level}` }, bar, createElement("span", {}, text));

export const createMutedText = (...children) => createElement("span", { class: "muted" }, ...children);

/** Create a column heading with `label` above `unit`. */
export const createHeading = (label, unit) => [
  createElement("span", {}, label),
  createElement("small", {}, unit ?? "\u00a0"),
];

export const createFigure = ({ label, value, unit, notes = [], level = "" }) =>
  createElement(
    "div",
    { class: `figure ${level}` },
    createElement("span", {}, label),
    createElement("p", {}, createElement("b", {}, value), " ", unit),
    notes.filter(Boolean).map((note) => createElement("span", {}, note)),
  );

/** Create a table. A heading is a label or `[label, unit]`; a row is an array of cells or `{ key, class, cells }`. */
export function createTable(headings, rows) {
  const createHeaderCell = (heading) =>
    createElement("th", { scope: "col" }, Array.isArray(heading) ? createHeading(...heading) : heading);
  const createRow = (row) =>
    createElement(
      "tr",
      { "data-key": row.key, class: row.class },
      (row.cells ?? row).map((cell) => createElement("td", {}, cell)),
    );
  const tableHead = headings && createElement("thead", {}, createElement("tr", {}, headings.map(createHeaderCell)));
  return createElement(
    "div",
    { class: "scroll-container" },
    createElement("table", {}, tableHead, createElement("tbody", {}, rows.map(createRow))),
  );
}

export const createNote = (...children) => createElement("p", { class: "note" }, ...children);

/** Create a paragraph in which text between backticks is rendered as code. */
export const createParagraph = (text) =>
  createElement(
    "p",
    {},
    text.split("`").map((part, index) => (index % 2 ? createElement("code", {}, part) : part)),
  );
