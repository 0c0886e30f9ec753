// A virtualized table: it renders only the rows near the viewport, and only the columns that fit completely.
import { createHeading } from "./components.js";
import { createElement, getElement, patchChildren } from "./dom.js";

// Rows are added and removed in blocks of this size, so that most scroll frames need no layout.
const OVERSCAN_ROWS = 8;
const scroller = getElement("scroller");

/**
 * A column has a `name`, a `label`, a `unit` and `renderCell(row, visibleColumns)`; `getSortValue(row)` makes it
 * sortable. On overflow, columns are hidden in ascending `priority`, the sort column last. A column with no `priority`
 * is never hidden.
 */
export class VirtualTable {
  #hiddenColumns = new Set();
  #layoutKey;
  #rowHeight = 40;
  #rows = [];
  renderedRows = [];

  constructor(table, columns, getRowClass) {
    Object.assign(this, { table, columns, getRowClass });
    [this.topSpacer, this.body, this.bottomSpacer] = ["spacer", "rows", "spacer"].map((kind) =>
      createElement("tbody", { class: kind }),
    );
    table.append(createElement("thead"), this.topSpacer, this.body, this.bottomSpacer);
    for (const spacer of [this.topSpacer, this.bottomSpacer])
      spacer.append(createElement("tr", { "aria-hidden": true }));
    scroller.addEventListener(
      "scroll",
      () => this.sort && table.offsetParent && this.#renderRows(this.#getRowElements()),
    );
  }

  render(rows, sort) {
    [this.#rows, this.sort] = [rows, sort];
    const layoutKey = `${this.table.parentNode.clientWidth} ${getComputedStyle(this.table).fontSize} ${sort.column.name}`;
    if (layoutKey !== this.#layoutKey) this.#hiddenColumns.clear();
    this.#layoutKey = layoutKey;
    this.table.ariaRowCount = rows.length + 1;
    this.#scrollToFocusedRow();
    this.#renderHeadings();
    this.#renderRows(new Map());
  }

  #getRowElements = () => new Map([...this.body.children].map((element) => [element.dataset.key, element]));

  #getVisibleColumns = () => this.columns.filter((column) => !this.#hiddenColumns.has(column));

  /** Scroll with the focused row if its new index is outside the viewport. */
  #scrollToFocusedRow() {
    const element = this.body.querySelector("tr:has(:focus-visible)");
    const rowIndex = element ? this.#rows.findIndex((row) => row.name === element.dataset.key) : -1;
    if (rowIndex < 0) return;
    const [first, last] = this.#getVisibleRange();
    const rowOffset = rowIndex - (element.ariaRowIndex - 2);
    if (rowIndex <= first || rowIndex >= last) scroller.scrollTop += rowOffset * this.#rowHeight;
  }

  #getVisibleRange() {
    const top = scroller.getBoundingClientRect().top - this.topSpacer.getBoundingClientRect().top;
    return [top, top + scroller.clientHeight].map((pixels) => Math.floor(pixels / this.#rowHeight));
  }

  #renderHeadings() {
    const createHeaderCell = (column) => {
      const direction = column === this.sort.column ? (this.sort.ascending ? "ascending" : "descending") : null;
      const content = createElement(
        column.getSortValue ? "button" : "div",
        { value: column.name },
        createHeading(column.label, column.unit),
      );
      return createElement(
        "th",
        { scope: "col", class: column.name, "data-key": column.name, "aria-sort": direction },
        content,
      );
    };
    patchChildren(this.table.tHead, createElement("tr", {}, this.#getVisibleColumns().map(createHeaderCell)));
  }

  #renderRows(reusableRows) {
    this.#renderBody(reusableRows);
    while (this.#hideOverflowingColumns()) {
      this.#renderHeadings();
      this.#renderBody(new Map());
    }
    const height = this.body.firstChild?.offsetHeight ?? this.#rowHeight;
    if (height !== this.#rowHeight) {
      this.#rowHeight = height;
      this.#renderBody(this.#getRowElements());
    }
  }

  #renderBody(reusableRows) {
    const [top] = this.#getVisibleRange();
    const rowCount = Math.ceil(scroller.clientHeight / this.#rowHeight) + 2 * OVERSCAN_ROWS;
    const blockIndex = Math.round(top / OVERSCAN_ROWS) - 1;
    const first = Math.max(Math.min(blockIndex * OVERSCAN_ROWS, this.#rows.length - rowCount), 0);
    const rows = (this.renderedRows = this.#rows.slice(first, first + rowCount));
    const columns = this.#getVisibleColumns();
    const createRow = (row, index) =>
      createElement(
        "tr",
        { "data-key": row.name, "aria-rowindex": first + index + 2, class: this.getRowClass(row) },
        columns.map(({ name, renderCell }) =>
          createElement("td", { class: name, "data-key": name }, renderCell(row, columns)),
        ),
      );
    patchChildren(
      this.body,
      rows.map((row, index) => reusableRows.get(row.name) ?? createRow(row, index)),
    );
    this.topSpacer.firstChild.style.height = `${first * this.#rowHeight}px`;
    this.bottomSpacer.firstChild.style.height = `${(this.#rows.length - first - rows.length) * this.#rowHeight}px`;
  }

  #hideOverflowingColumns() {
    let overflowWidth = this.table.offsetWidth - this.table.parentNode.clientWidth;
    const previousHiddenCount = this.#hiddenColumns.size;
    const hideableColumns = this.#getVisibleColumns().filter((column) => column.priority);
    const isSorted = (column) => column === this.sort.column;
    for (const column of hideableColumns.sort((a, b) => isSorted(a) - isSorted(b) || a.priority - b.priority)) {
      if (overflowWidth <= 0) break;
      overflowWidth -= this.table.querySelector(`th.${column.name}`).offsetWidth;
      this.#hiddenColumns.add(column);
    }
    return this.#hiddenColumns.size > previousHiddenCount;
  }
}
