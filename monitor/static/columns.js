// Column definitions: those that symbols and books share, and those of the symbol list.
import { store } from "./api.js";
import { createGauge, createMeter, createMutedText } from "./components.js";
import { createElement } from "./dom.js";
import {
  createStatusBadges,
  getSeverityRank,
  isInSession,
  UNUSUAL_GAP_RATIO,
  UNUSUAL_MOVE_RATIO,
  UNUSUAL_PERCENTILE,
} from "./feed_state.js";
import {
  formatAge,
  formatLogReturn,
  formatLoss,
  formatPercent,
  formatPrice,
  formatRatio,
  formatStandardDeviation,
} from "./format.js";
import { createSparkline } from "./sparklines.js";
import { buildPageLink } from "./url_state.js";

const METER_MAX_RATIO = 3;

export const createNameLink = (recordKind, name) =>
  createElement("a", { class: "name", href: buildPageLink(recordKind, name), title: name }, name);

export const defineNumberColumn = (name, label, unit, priority, format) => ({
  name,
  label,
  unit,
  priority,
  getSortValue: (row) => row[name],
  renderCell: (row) => format(row[name], row),
});

const STATUS_COLUMN = {
  name: "condition",
  label: "Status",
  priority: 12,
  getSortValue: getSeverityRank,
  renderCell: createStatusBadges,
};

/** Define the name and status columns. If the status column is hidden, its badges move into the name cell. */
export const defineLeadingColumns = (recordKind, label) => [
  {
    name: "name",
    label,
    getSortValue: (row) => row.name,
    renderCell: (row, visibleColumns) => [
      createNameLink(recordKind, row.name),
      !visibleColumns.includes(STATUS_COLUMN) && createStatusBadges(row),
    ],
  },
  STATUS_COLUMN,
];

export const defineAgeColumn = (field, label, priority) => ({
  name: "age",
  label,
  unit: "ago",
  priority,
  getSortValue: (row) => (row[field] ? -Date.parse(row[field]) : null),
  renderCell: (row) => formatAge(row[field], store.now),
});

const createMoveRatioCell = (ratio) =>
  createGauge(
    createMeter(ratio / METER_MAX_RATIO, { markerPosition: 1 / METER_MAX_RATIO }),
    formatRatio(ratio),
    ratio >= UNUSUAL_MOVE_RATIO ? "high" : "",
  );

const createGapCell = (ratio, row) =>
  createElement(
    "span",
    { class: ratio >= UNUSUAL_GAP_RATIO ? "high" : "" },
    formatLogReturn(row.overnight_return),
    createElement("small", {}, ratio == null ? "" : `${ratio.toFixed(1)}×`),
  );

const createPercentileCell = (percentile) =>
  createElement("span", { class: percentile > UNUSUAL_PERCENTILE ? "high" : "" }, formatPercent(percentile, 0));

const createJumpCountCell = (jumpCount, row) =>
  jumpCount
    ? createElement("span", { class: `jump-count ${row.jump ? "now" : ""}` }, jumpCount)
    : createMutedText(jumpCount ?? "–");

const defineVolatilityColumn = (horizon, priority) =>
  defineNumberColumn(`vol_${horizon}`, `Vol ${horizon}`, "annualised", priority, (value) => formatPercent(value));

export const SYMBOL_COLUMNS = [
  ...defineLeadingColumns("symbol", "Symbol"),
  defineNumberColumn("price", "Price", null, 11, formatPrice),
  defineNumberColumn("gap_vs_expected", "Gap", "× expected", 10, createGapCell),
  defineNumberColumn("rv_today_total", "Moved", "today", 3, formatStandardDeviation),
  defineNumberColumn("rv_today_total_expected", "Expected", "by now", 1, formatStandardDeviation),
  {
    ...defineNumberColumn("vs_expected", "Vs expected", "with the gap", 15, createMoveRatioCell),
    getSortGroup: (row) => !isInSession(row),
  },
  defineNumberColumn("jumps_today", "Jumps", "today", 7, createJumpCountCell),
  defineVolatilityColumn("1h", 4),
  defineVolatilityColumn("1d", 0),
  defineNumberColumn("vol_1d_percentile", "Rank", "in its year", 9, createPercentileCell),
  { name: "sparkline", label: "Vol 1d", unit: "last 78 bars", priority: 8, renderCell: createSparkline },
  defineVolatilityColumn("5d", 2),
  defineVolatilityColumn("22d", 6),
  defineNumberColumn("iv_30d", "IV 30d", "annualised", 5, (value) => formatPercent(value)),
  defineNumberColumn("value_at_risk_99_1d", "VaR 99%", "1 day, long", 14, formatLoss),
  defineAgeColumn("last_trade", "Traded", 13),
];
