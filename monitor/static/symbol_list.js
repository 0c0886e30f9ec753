// The symbols page: summary panels, and one row per symbol.
import { createAlertSummary } from "./alerts.js";
import { createAnnouncementSummary } from "./announcements.js";
import { store } from "./api.js";
import { createBookSummary } from "./book_list.js";
import { SYMBOL_COLUMNS } from "./columns.js";
import { createParagraph } from "./components.js";
import { createElement, getElement, patchChildren } from "./dom.js";
import { FEED_STATES, isUnusual, UNUSUAL_GAP_RATIO, UNUSUAL_MOVE_RATIO } from "./feed_state.js";
import { RecordList } from "./record_list.js";
import { refreshSparklines } from "./sparklines.js";

const SUMMARY_ROW_COUNT = 3;
const RARE_CONDITIONS = ["replay", "halted", "unreadable"];

const conditionFilters = Object.entries(FEED_STATES).map(([condition, properties]) => [
  condition,
  {
    ...properties,
    isHiddenWhenEmpty: RARE_CONDITIONS.includes(condition),
    matchesRow: (row) => row.condition === condition,
  },
]);

const symbolList = new RecordList(getElement("board"), {
  recordKind: "symbol",
  columns: SYMBOL_COLUMNS,
  defaultSortColumn: "vs_expected",
  filters: {
    unusual: {
      label: "Unusual",
      description: `Moving ${UNUSUAL_MOVE_RATIO}× as much as expected, a gap of ${UNUSUAL_GAP_RATIO}× the expected one, a jump today, or volatility at the top of its year`,
      matchesRow: isUnusual,
    },
    ...Object.fromEntries(conditionFilters),
    degraded: {
      label: "Degraded",
      description: "The forecast has a data quality issue",
      isHiddenWhenEmpty: true,
      matchesRow: (row) => row.status === "degraded",
    },
  },
  getRowClass: (row) => `${row.condition} ${isUnusual(row) ? "unusual" : ""}`,
  createEmptyMessage: () => [createElement("h2", {}, "No forecasts yet"), ...store.next_steps.map(createParagraph)],
});

export function renderSymbolList() {
  const summaryPanels = getElement("briefing");
  summaryPanels.hidden = !store.symbols.size;
  if (summaryPanels.offsetParent) {
    getElement("brief-books").parentNode.hidden = !store.books.size;
    patchChildren(getElement("brief-alerts"), createAlertSummary(SUMMARY_ROW_COUNT));
    patchChildren(getElement("brief-books"), createBookSummary(SUMMARY_ROW_COUNT));
    patchChildren(getElement("brief-announcements"), createAnnouncementSummary(SUMMARY_ROW_COUNT));
  }
  symbolList.render(store.symbols);
  if (symbolList.grid.table.querySelector("th.sparkline")) refreshSparklines(symbolList.grid.renderedRows);
}
