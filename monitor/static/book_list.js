// The books page, and its summary on the symbols page.
import { store } from "./api.js";
import { createNameLink, defineAgeColumn, defineLeadingColumns, defineNumberColumn } from "./columns.js";
import { createGauge, createMeter, createMutedText, createParagraph, createTable } from "./components.js";
import { createElement, getElement } from "./dom.js";
import { FEED_STATES } from "./feed_state.js";
import { formatInteger, formatPercent, formatUtcDate, makeSigned } from "./format.js";
import { RecordList } from "./record_list.js";

const NEAR_LIMIT_USAGE = 0.9;
const METER_MAX_USAGE = 1.25;

export const formatAmount = (value) => (value < 0 ? makeSigned(formatInteger)(value) : formatInteger(value));
export const getLimitLevel = (usage) => (usage > 1 ? "over" : usage > NEAR_LIMIT_USAGE ? "high" : "");
// Usage above 1 is shown as at least 101%, so that a breach never rounds to 100%.
export const formatLimitUsage = (usage) => formatPercent(usage > 1 ? Math.max(usage, 1.01) : usage, 0);

const createLimitGauge = (usage) =>
  usage == null
    ? createMutedText("no limit")
    : createGauge(
        createMeter(usage / METER_MAX_USAGE, { markerPosition: 1 / METER_MAX_USAGE }),
        formatLimitUsage(usage),
        getLimitLevel(usage),
      );

const createContributorCell = ({ contributor, value_at_risk_99_1d: valueAtRisk }) =>
  contributor && valueAtRisk > 0
    ? [contributor[0], createElement("small", {}, "\u00a0", formatPercent(contributor[1] / valueAtRisk, 0))]
    : "–";

const defineCurrencyColumn = (name, label, priority, format = formatAmount) =>
  defineNumberColumn(name, label, "currency", priority, (value) => format(value));

const bookList = new RecordList(getElement("books"), {
  recordKind: "book",
  prefix: "book_",
  defaultSortColumn: "limit_used",
  columns: [
    ...defineLeadingColumns("book", "Book"),
    defineNumberColumn("value_at_risk_99_1d", "VaR 99%", "1 day, currency", 15, formatAmount),
    defineCurrencyColumn("limit", "Limit", 7),
    defineNumberColumn("limit_used", "Used", "of the limit", 0, createLimitGauge),
    defineCurrencyColumn("profit_today", "P&L today", 8, makeSigned(formatInteger)),
    {
      name: "contributor",
      label: "Largest contributor",
      unit: "share of VaR",
      priority: 5,
      renderCell: createContributorCell,
    },
    defineCurrencyColumn("gross", "Gross", 2),
    defineCurrencyColumn("net", "Net", 1),
    defineNumberColumn(
      "exceptions_99_1d",
      "Exceptions",
      "in days",
      4,
      (days, row) => `${formatInteger(days)} in ${formatInteger(row.exception_days)}`,
    ),
    defineNumberColumn("last_exception", "Last exception", null, 3, formatUtcDate),
    defineAgeColumn("time", "Bar", 6),
  ],
  filters: {
    over: { label: "Over limit", matchesRow: (row) => row.limit_used > 1 },
    near: {
      label: "Near limit",
      description: `Above ${formatPercent(NEAR_LIMIT_USAGE, 0)} of it`,
      matchesRow: (row) => getLimitLevel(row.limit_used) === "high",
    },
    degraded: {
      label: "Degraded",
      description: "A constituent is unknown, stale or has an unconfirmed move",
      matchesRow: (row) => row.status === "degraded",
    },
    stale: { ...FEED_STATES.stale, matchesRow: (row) => row.condition === "stale" },
  },
  getRowClass: (row) => `${row.condition} ${row.limit_used > 1 ? "over-limit" : ""}`,
  createEmptyMessage: () => [
    createElement("h2", {}, "No books yet"),
    createParagraph("List your positions in a file with the columns `book`, `symbol`, `value` and `limit`."),
    createParagraph("Give it to `volstream live --books FILE`, or beside the workers to `volstream books FILE`."),
  ],
});

export const renderBookList = () => bookList.render(store.books);

/** Create a table of the `maxCount` books with the highest limit usage. */
export function createBookSummary(maxCount) {
  const books = [...store.books.values()].sort((a, b) => (b.limit_used ?? 0) - (a.limit_used ?? 0));
  const createRow = (row) => ({
    key: row.name,
    cells: [
      createElement(
        "span",
        { class: `indicator ${getIndicatorClass(row)}` },
        createNameLink("book", row.name),
        createMutedText(getStatusLabel(row)),
      ),
      createMutedText(formatAmount(row.value_at_risk_99_1d)),
      createLimitGauge(row.limit_used),
    ],
  });
  return createTable(null, books.slice(0, maxCount).map(createRow));
}

const getIndicatorClass = (row) =>
  row.limit_used > 1 ? "critical" : row.status === "degraded" ? "warning" : row.condition;
const getStatusLabel = (row) => (row.condition !== "live" ? row.condition : row.status !== "ok" && row.status);
