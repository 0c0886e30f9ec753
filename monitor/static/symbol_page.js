// The detail page of one symbol: its charts, tables and headline figures.
import { ANNOUNCEMENT_HEADINGS, formatSizeCells, getKindLabel, selectMajorAnnouncements } from "./announcements.js";
import { store } from "./api.js";
import { Chart } from "./chart.js";
import { createFigure, createGauge, createMeter, createNote, createSignedMeter, createTable } from "./components.js";
import { createDetailRenderer } from "./detail_page.js";
import { createElement, getElement, patchChildren } from "./dom.js";
import { UNUSUAL_MOVE_RATIO } from "./feed_state.js";
import {
  formatCount,
  formatDay,
  formatDayAndTime,
  formatDuration,
  formatFixed,
  formatIdentifier,
  formatLogReturn,
  formatLoss,
  formatPercent,
  formatPrice,
  formatRatio,
  formatStandardDeviation,
  formatTimeOfDay,
  formatWeekdayAndTime,
  makeSigned,
  toStandardDeviation,
} from "./format.js";

const PERCENT_FORMATS = {
  format: (value) => formatPercent(value, 2),
  formatTick: (value, decimals) => formatPercent(value, Math.max(decimals - 2, 0)),
};
const VOLATILITY_FORMATS = { ...PERCENT_FORMATS, format: (value) => formatPercent(value) };
const CONE_HORIZONS = { "1d": "1 day", "5d": "5 days", "22d": "22 days", "63d": "63 days" };
// Sampling error of one month's realized volatility relative to its forecast.
const BIAS_TOLERANCE = 0.1;
const charts = Object.fromEntries(
  ["path", "realized", "cone", "term", "day", "hour"].map((id) => [id, new Chart(getElement(id))]),
);

/** Convert a 1-day `variance` to an annualised volatility, with the scale of `record`. */
const toAnnualizedVolatility = (record, variance) =>
  variance == null ? null : record.vol_1d * Math.sqrt(variance / record.variance_1d);

function renderIntradayCharts(bars) {
  const labels = bars.map((bar) => formatTimeOfDay(bar.time));
  const varianceField = bars.some((bar) => bar.rv_today_total_expected != null) ? "rv_today_total" : "rv_today";
  charts.path.render({
    labels,
    format: formatPrice,
    formatTick: (value, decimals) => formatFixed(value, Math.max(decimals, 0)),
    series: [
      { label: "Jump", kind: "jump", dots: "only", values: bars.map((bar) => (bar.jump ? bar.price : null)) },
      { label: "Price", kind: "outcome", values: bars.map((bar) => bar.price) },
    ],
  });
  charts.realized.render({
    labels,
    ...PERCENT_FORMATS,
    series: [
      {
        label: "Expected before the open",
        kind: "forecast",
        values: bars.map((bar) => toStandardDeviation(bar[`${varianceField}_expected`])),
      },
      {
        label: varianceField === "rv_today" ? "Moved, without the gap" : "Moved",
        kind: "outcome",
        values: bars.map((bar) => toStandardDeviation(bar[varianceField])),
      },
    ],
  });
}

function renderOutcomeChart(chart, bars, horizon, ...bands) {
  const outcomes = bars.map((bar) => bar[`outcome_${horizon}`]);
  chart.render({
    labels: bars.map((bar) => formatDayAndTime(bar.time)),
    ...VOLATILITY_FORMATS,
    pendingStartIndex: Math.max(
      outcomes.findLastIndex((outcome) => outcome != null),
      0,
    ),
    series: [
      ...bands,
      { label: "Realized", kind: "outcome", values: outcomes },
      { label: "Forecast", kind: "forecast", values: bars.map((bar) => bar[`vol_${horizon}`]) },
    ],
  });
}

function describeBias(ratio) {
  if (ratio == null) return "It is too soon to say whether forecasts run high or low.";
  const relativeError = Math.sqrt(ratio) - 1;
  const assessment =
    Math.abs(relativeError) < BIAS_TOLERANCE ? "were about right" : relativeError > 0 ? "ran low" : "ran high";
  return `Over about the last month, forecasts ${assessment}: volatility came out ${formatPercent(Math.abs(relativeError), 0)} ${relativeError > 0 ? "above" : "below"} them.`;
}

/** Render `plot` with an optional `caption`, or show `placeholder` if there is no plot. */
function renderOptionalChart(id, plot, placeholder, caption) {
  getElement(id).hidden = !plot;
  patchChildren(getElement(`${id}-note`), (!plot || caption) && createNote(plot ? caption : placeholder));
  if (plot) charts[id].render(plot);
}

function buildConePlot(latest, cone) {
  const horizons = Object.keys(CONE_HORIZONS).filter((horizon) => cone[horizon]);
  const getQuantiles = (index) => horizons.map((horizon) => cone[horizon][index]);
  const buildBand = (label, index) => ({
    label,
    kind: `band shade-${index}`,
    values: getQuantiles(index),
    upper: getQuantiles(6 - index),
  });
  const series = [
    buildBand("Range", 0),
    buildBand("Middle 80%", 1),
    buildBand("Middle half", 2),
    { label: "Median", kind: "median", values: getQuantiles(3) },
    { label: "Now", kind: "outcome", dots: true, values: horizons.map((horizon) => latest[`vol_${horizon}`]) },
  ];
  return (
    horizons.length > 0 && {
      labels: horizons.map((horizon) => CONE_HORIZONS[horizon]),
      ...VOLATILITY_FORMATS,
      defaultIndex: 0,
      series,
    }
  );
}

function buildTermStructurePlot(closes) {
  const hasImplied = closes.some((close) => close.implied_vol != null);
  const series = [
    {
      label: "Announcement",
      kind: "jump",
      dots: "only",
      values: closes.map((close) => (close.announcements.length ? close.vol : null)),
      legendTexts: closes.map((close) => close.announcements.map(formatIdentifier).join(", ")),
    },
    hasImplied && {
      label: "Implied",
      kind: "implied",
      values: closes.map((close) => close.implied_vol),
      legendTexts: closes.map(
        (close) => `${formatPercent(close.implied_vol)}, ${formatDuration(close.implied_age)} old`,
      ),
    },
    { label: "Forecast", kind: "forecast", values: closes.map((close) => close.vol) },
  ];
  return (
    closes.length > 0 && {
      labels: closes.map((close) => formatDay(close.until)),
      ...VOLATILITY_FORMATS,
      series: series.filter(Boolean),
    }
  );
}

function renderCharts({ latest, bars, today: sessionStartIndex, cone, closes }) {
  const getBoundSeries = (name) => bars.map((bar) => toAnnualizedVolatility(bar, bar[name]));
  const interval = {
    label: "80% interval",
    kind: "band shade-1",
    values: getBoundSeries("variance_1d_low"),
    upper: getBoundSeries("variance_1d_high"),
  };
  const lacksImplied = closes.every((close) => close.implied_vol == null);
  renderIntradayCharts(bars.slice(sessionStartIndex));
  renderOutcomeChart(charts.day, bars, "1d", interval);
  renderOutcomeChart(charts.hour, bars, "1h");
  patchChildren(getElement("bias"), createNote(describeBias(latest.outcome_ratio_1d)));
  renderOptionalChart("cone", buildConePlot(latest, cone), "Too few closes are known to say.");
  renderOptionalChart(
    "term",
    buildTermStructurePlot(closes),
    "No outlook has been published for this record.",
    lacksImplied && "There is no options data to compare with.",
  );
}

const MODEL_NAMES = { har: "HAR", garch: "GARCH", rbf: "RBF network", wavelet: "Wavelet" };
const POSITION_HEADINGS = {
  "1d": ["Long", "1 day"],
  "10d": ["Long", "10 days"],
  "1d_short": ["Short", "1 day"],
  "10d_short": ["Short", "10 days"],
};
const IMPLIED_VOL_TENORS = {
  iv_1d: "1 day",
  iv_10d: "10 days",
  iv_30d: "30 days",
  iv_60d: "60 days",
  iv_90d: "90 days",
};
const INDEX_TENORS = { index_1d: "1 day", index_9d: "9 days", index_30d: "30 days", index_3m: "3 months" };
const MAX_ANNOUNCEMENTS = 6;
const RISK_MEASURE_LABELS = {
  value_at_risk_99: "VaR 99%",
  value_at_risk_975: "VaR 97.5%",
  shortfall_975: "Shortfall 97.5%",
};

const formatPercentagePoints = makeSigned((change) => `${(change * 100).toFixed(1)} points`);

function createAttributionTable({ latest, changes }) {
  const contributions = Object.entries(changes);
  if (!contributions.length) return createNote("This record has no earlier close to compare with.");
  const total = contributions.reduce((sum, [, contribution]) => sum + contribution, 0);
  const maxMagnitude = Math.max(...contributions.map(([, contribution]) => Math.abs(contribution)), latest.vol_1d / 20);
  const createRow = ([label, contribution]) => [
    label,
    createGauge(createSignedMeter(contribution, maxMagnitude), formatPercentagePoints(contribution), "wide"),
  ];
  return createTable(null, [
    ["At the last close", `${formatPercent(latest.vol_1d - total)} annualised`],
    ...contributions.map(createRow),
    [createElement("b", {}, "Now"), createElement("b", {}, `${formatPercent(latest.vol_1d)} annualised`)],
  ]);
}

function createAnnouncementTable({ announcements }) {
  if (!announcements.length) return createNote("None is known.");
  const createRow = (announcement) => [
    getKindLabel(announcement.kind),
    formatWeekdayAndTime(announcement.time),
    ...formatSizeCells(announcement),
  ];
  return createTable(ANNOUNCEMENT_HEADINGS, selectMajorAnnouncements(announcements, MAX_ANNOUNCEMENTS).map(createRow));
}

function createModelTable({ latest }) {
  const names = Object.keys(latest).flatMap(
    (field) => (latest[field] != null && field.match(/^(\w+)_weight_1d$/)?.[1]) || [],
  );
  const rows = names.map((model) => [
    MODEL_NAMES[model] ?? model,
    formatPercent(toAnnualizedVolatility(latest, latest[`${model}_variance_1d`])),
    createGauge(createMeter(latest[`${model}_weight_1d`]), formatPercent(latest[`${model}_weight_1d`], 0)),
    formatFixed(latest[`${model}_qlike_1d`], 3),
  ]);
  const combined = ["Combined", formatPercent(latest.vol_1d), "", formatFixed(latest.qlike_1d, 3)].map((cell) =>
    createElement("b", {}, cell),
  );
  return createTable(
    [["Model"], ["Volatility", "annualised"], ["Weight"], ["QLIKE", "lower is better"]],
    [...rows, combined],
  );
}

function createRiskTable({ latest }) {
  const createRow = ([name, label]) => [
    label,
    ...Object.keys(POSITION_HEADINGS).map((position) => formatLoss(latest[`${name}_${position}`])),
  ];
  const [longExceptionCount, shortExceptionCount] = [latest.exceptions_99_1d, latest.exceptions_99_1d_short];
  return [
    createTable(["", ...Object.values(POSITION_HEADINGS)], Object.entries(RISK_MEASURE_LABELS).map(createRow)),
    createNote(
      `Of the last ${formatCount(latest.exception_days, "day")}, a long position lost more than its 99% VaR on ${longExceptionCount}, and a short one on ${shortExceptionCount}.`,
    ),
  ];
}

function createRealizedMeasureTable({ latest, expected_gap }) {
  // Bipower variation is an estimate, and can exceed the total.
  const continuousVariance = Math.min(latest.bipower_today, latest.rv_today);
  return [
    createTable(null, [
      [
        "Opening gap",
        [
          formatLogReturn(latest.overnight_return),
          expected_gap != null && createElement("small", {}, `±${formatLoss(expected_gap)} expected`),
        ],
      ],
      ["Moved since the open", formatStandardDeviation(latest.rv_today)],
      ["– without jumps", formatStandardDeviation(continuousVariance)],
      ["– from rises", formatStandardDeviation(latest.semivariance_up_today)],
      ["– from falls", formatStandardDeviation(latest.semivariance_down_today)],
      ["Expected until the close", `±${formatStandardDeviation(latest.variance_to_close)}`],
    ]),
    createNote(
      `${formatCount(latest.jumps_today, "jump")} and ${formatCount(latest.missing_bars_today, "missing bar")}. `,
      "Parts of a move add up as squares. The part without jumps is an estimate, capped at the total.",
    ),
  ];
}

function createImpliedVolatilityTable({ latest }) {
  const createRows = (fields, kind) =>
    Object.entries(fields).flatMap(([name, tenor]) =>
      latest[name] == null ? [] : [[`${kind}, ${tenor}`, formatPercent(latest[name])]],
    );
  const rows = [...createRows(IMPLIED_VOL_TENORS, "At the money"), ...createRows(INDEX_TENORS, "Index")];
  if (!rows.length) return createNote("None is in use.");
  return [
    createTable(null, rows),
    latest.iv_age != null && createNote(`The options snapshot is ${formatDuration(latest.iv_age)} older than the bar.`),
  ];
}

function renderTables(details) {
  for (const [id, createContent] of Object.entries({
    why: createAttributionTable,
    coming: createAnnouncementTable,
    models: createModelTable,
    risk: createRiskTable,
    measures: createRealizedMeasureTable,
    options: createImpliedVolatilityTable,
  }))
    patchChildren(getElement(id), createContent(details));
}

const describePercentile = (percentile) =>
  percentile != null && `Above ${formatPercent(percentile, 0)} of its closes in the last year`;

function buildFigures({ latest, vs_expected }) {
  const buildVolatilityFigure = (label, value, ...notes) => ({
    label,
    value: formatPercent(value),
    unit: "annualised",
    notes,
  });
  const [low, high] = [latest.variance_1d_low, latest.variance_1d_high].map((bound) =>
    formatPercent(toAnnualizedVolatility(latest, bound)),
  );
  const moveDescription =
    latest.rv_today_total_expected == null
      ? `${formatStandardDeviation(latest.rv_today)} against ${formatStandardDeviation(latest.rv_today_expected)}, without the gap`
      : `${formatStandardDeviation(latest.rv_today_total)} against ${formatStandardDeviation(latest.rv_today_total_expected)}, with the gap`;
  const valueAtRiskToClose = latest.value_at_risk_99_to_close;
  return [
    {
      label: "Today’s move",
      value: formatRatio(vs_expected),
      unit: "expected",
      notes: [moveDescription],
      level: vs_expected >= UNUSUAL_MOVE_RATIO ? "high" : "",
    },
    buildVolatilityFigure(
      "Volatility, next hour",
      latest.vol_1h,
      `A typical move of ±${formatStandardDeviation(latest.variance_1h)}`,
    ),
    buildVolatilityFigure(
      "Volatility, next day",
      latest.vol_1d,
      `A typical move of ±${formatStandardDeviation(latest.variance_1d)}`,
      `80% interval: ${low} to ${high}`,
      describePercentile(latest.vol_1d_percentile),
    ),
    buildVolatilityFigure(
      "Volatility, next 22 days",
      latest.vol_22d,
      latest.iv_30d != null && `Implied over 30 days: ${formatPercent(latest.iv_30d)}`,
      describePercentile(latest.vol_22d_percentile),
    ),
    {
      label: "99% VaR, 1 day",
      value: formatLoss(latest.value_at_risk_99_1d),
      unit: "of a long position",
      notes: [
        valueAtRiskToClose != null &&
          `To the ${latest.at_close ? "next " : ""}close: ${formatLoss(valueAtRiskToClose)}`,
      ],
    },
  ];
}

export const renderSymbol = createDetailRenderer(getElement("symbol"), {
  recordKind: "symbol",
  rows: store.symbols,
  backLink: "#",
  formatHeadline: (latest) => formatPrice(latest.price),
  renderDetails(details, figuresElement) {
    patchChildren(figuresElement, buildFigures(details).map(createFigure));
    renderTables(details);
    renderCharts(details);
  },
});
