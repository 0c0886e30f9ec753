// The detail page of one book.
import { store } from "./api.js";
import { formatAmount, formatLimitUsage, getLimitLevel } from "./book_list.js";
import { Chart } from "./chart.js";
import { createNameLink } from "./columns.js";
import { createFigure, createGauge, createNote, createSignedMeter, createTable } from "./components.js";
import { createDetailRenderer } from "./detail_page.js";
import { getElement, patchChildren } from "./dom.js";
import { formatCount, formatDayAndTime, formatInteger, formatPercent, formatUtcDate, makeSigned } from "./format.js";

const MAX_TABLE_ROWS = 8;
const RISK_MEASURE_LABELS = {
  value_at_risk_99: "VaR 99%",
  value_at_risk_975: "VaR 97.5%",
  shortfall_99: "Shortfall 99%",
  shortfall_975: "Shortfall 97.5%",
};
const HORIZON_LABELS = { to_close: "To the close", "1d": "1 day", "10d": "10 days" };
const riskChart = new Chart(getElement("book-risk"));

const buildCurrencyFigure = (label, value, ...notes) => ({ label, value, notes: ["In the book’s currency", ...notes] });

const buildFigures = (book) => [
  {
    label: "Limit used",
    value: formatLimitUsage(book.limit_used),
    notes: [book.limit == null ? "The book has no limit" : `Of a limit of ${formatAmount(book.limit)}`],
    level: getLimitLevel(book.limit_used),
  },
  buildCurrencyFigure("99% VaR, 1 day", formatAmount(book.value_at_risk_99_1d)),
  buildCurrencyFigure("P&L today", makeSigned(formatInteger)(book.profit_today)),
  buildCurrencyFigure("Gross value", formatAmount(book.gross), `Net: ${formatAmount(book.net)}`),
];

function createContributorTable({ contributions, values, value_at_risk_99_1d: valueAtRisk }) {
  const sortedContributions = Object.entries(contributions).sort(([, a], [, b]) => Math.abs(b) - Math.abs(a));
  if (!sortedContributions.length || !valueAtRisk) return createNote("The book holds nothing that has a forecast.");
  const maxContribution = Math.abs(sortedContributions[0][1]);
  const createRow = ([symbol, contribution]) => ({
    key: symbol,
    cells: [
      createNameLink("symbol", symbol),
      formatAmount(values[symbol]),
      formatAmount(contribution),
      createGauge(createSignedMeter(contribution, maxContribution), formatPercent(contribution / valueAtRisk, 0)),
    ],
  });
  const omittedContributions = sortedContributions.slice(MAX_TABLE_ROWS);
  return [
    createTable(
      [["Symbol"], ["Position", "currency"], ["Contribution", "currency"], ["Share", "of VaR"]],
      sortedContributions.slice(0, MAX_TABLE_ROWS).map(createRow),
    ),
    createNote(
      "A negative contribution is a hedge.",
      omittedContributions.length > 0 &&
        ` The ${formatCount(omittedContributions.length, "other position")} add ${formatAmount(omittedContributions.reduce((sum, [, contribution]) => sum + contribution, 0))}.`,
    ),
  ];
}

const createExceptionTable = (book) => [
  createTable(
    null,
    book.exception_dates
      .slice(-MAX_TABLE_ROWS)
      .toReversed()
      .map((day) => [formatUtcDate(day)]),
  ),
  createNote(
    `${book.exceptions_99_1d} in the last ${formatCount(book.exception_days, "day")}, where ${(book.exception_days / 100).toFixed(1)} are expected.`,
  ),
];

const createRiskTable = (book) =>
  createTable(
    ["", ...Object.values(HORIZON_LABELS)],
    Object.entries(RISK_MEASURE_LABELS).map(([name, label]) => [
      label,
      ...Object.keys(HORIZON_LABELS).map((horizon) => formatAmount(book[`${name}_${horizon}`])),
    ]),
  );

export const renderBook = createDetailRenderer(getElement("book"), {
  recordKind: "book",
  rows: store.books,
  backLink: "#books",
  formatHeadline: (book) => formatCount(Object.keys(book.values).length, "position"),
  renderDetails({ latest, bars }, figuresElement) {
    patchChildren(figuresElement, buildFigures(latest).map(createFigure));
    patchChildren(getElement("contributors"), createContributorTable(latest));
    patchChildren(getElement("exceptions"), createExceptionTable(latest));
    patchChildren(getElement("book-losses"), createRiskTable(latest));
    riskChart.render({
      labels: bars.map((bar) => formatDayAndTime(bar.time)),
      format: formatAmount,
      formatTick: formatAmount,
      series: [
        { label: "Limit", kind: "limit", values: bars.map((bar) => bar.limit ?? latest.limit) },
        { label: "VaR", kind: "forecast", values: bars.map((bar) => bar.risk) },
      ],
    });
  },
});
