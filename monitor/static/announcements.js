// The announcements page, and its summary on the symbols page.
import { buildApiUrl, createCachedFetcher, store } from "./api.js";
import { createNameLink } from "./columns.js";
import { createMutedText, createNote, createTable } from "./components.js";
import { createElement, getElement, patchChildren } from "./dom.js";
import {
  formatCount,
  formatIdentifier,
  formatInteger,
  formatPercent,
  formatStandardDeviation,
  formatTimeUntil,
  formatWeekdayAndTime,
  makeSigned,
} from "./format.js";
import { searchRows } from "./record_list.js";
import { getQueryParameter } from "./url_state.js";

// Announcement sizes are computed from a sample, so that the cost is independent of the symbol count.
const MAX_SAMPLE_SYMBOLS = 40;
const REFRESH_INTERVAL_MS = 3000;
const KIND_LABELS = {
  earnings: "Earnings",
  fomc: "FOMC decision",
  fomc_minutes: "FOMC minutes",
  cpi: "US inflation",
  payrolls: "US payrolls",
  us_election: "US election",
  ecb: "ECB decision",
  boe: "Bank of England",
  boj: "Bank of Japan",
  rbi: "Reserve Bank of India",
  india_budget: "India’s budget",
};
export const ANNOUNCEMENT_HEADINGS = [
  ["Announcement"],
  ["Due", "your time"],
  ["Typical move", "from it alone"],
  ["Adds", "to a day’s vol"],
];

export const formatSizeCells = (announcement) => [
  `±${formatStandardDeviation(announcement.variance)}`,
  makeSigned(formatPercent)(announcement.day_increase, 0),
];
export const getKindLabel = (kind) => (Object.hasOwn(KIND_LABELS, kind) ? KIND_LABELS[kind] : formatIdentifier(kind));

/** Return the first `maxCount` major announcements, or minor ones if there is no major one. */
export function selectMajorAnnouncements(announcements, maxCount) {
  const major = announcements.filter((announcement) => !announcement.is_minor);
  return (major.length ? major : announcements).slice(0, maxCount);
}

const fetchLatest = createCachedFetcher();
let sample = {};

/**
 * Fetch the upcoming announcements for a sample of the symbols that match the search, preferring those with earnings
 * within 10 days. `placeholder` is the text to show after an error or for an empty result.
 */
function getUpcomingAnnouncements() {
  const [query, refreshKey] = [
    getQueryParameter("search"),
    `${Math.floor(performance.now() / REFRESH_INTERVAL_MS)} ${store.symbols.size}`,
  ];
  if (refreshKey !== sample.refreshKey || query !== sample.query) {
    const currentRows = searchRows(store.symbols, query).matchedRows.filter(
      (row) => !["stale", "unreadable"].includes(row.condition),
    );
    const hasEarnings = (row) => row.earnings_share_10d > 0;
    currentRows.sort((a, b) => hasEarnings(b) - hasEarnings(a) || (a.name > b.name) - (a.name < b.name));
    sample = {
      refreshKey,
      query,
      size: currentRows.length,
      names: currentRows.slice(0, MAX_SAMPLE_SYMBOLS).map((row) => row.name),
    };
  }
  const { data, error } = fetchLatest(buildApiUrl("announcements", "symbol", sample.names), refreshKey);
  const announcements = data?.filter((announcement) => Date.parse(announcement.time) > store.now);
  return {
    announcements: announcements ?? [],
    placeholder: error ? `Not up to date: ${error}.` : announcements?.length === 0 && "None is known.",
  };
}

const createTitle = (announcement) => [
  getKindLabel(announcement.kind),
  announcement.symbols === 1 && createMutedText(" ", announcement.largest),
];

export function createAnnouncementSummary(maxCount) {
  const { announcements, placeholder } = getUpcomingAnnouncements();
  const createRow = (announcement) => [
    createTitle(announcement),
    createMutedText(formatTimeUntil(announcement.time, store.now)),
    `±${formatStandardDeviation(announcement.variance)}`,
  ];
  return placeholder
    ? createNote(placeholder)
    : createTable(null, selectMajorAnnouncements(announcements, maxCount).map(createRow));
}

export function renderAnnouncements() {
  const { announcements, placeholder } = getUpcomingAnnouncements();
  const createRow = (announcement) => ({
    key: `${announcement.time} ${announcement.kind}`,
    class: announcement.is_minor ? "muted" : null,
    cells: [
      createTitle(announcement),
      [
        formatWeekdayAndTime(announcement.time),
        createElement("small", {}, formatTimeUntil(announcement.time, store.now)),
      ],
      ...formatSizeCells(announcement),
      formatInteger(announcement.symbols),
      [
        createNameLink("symbol", announcement.largest),
        createElement("small", {}, `±${formatStandardDeviation(announcement.largest_variance)}`),
      ],
    ],
  });
  const headings = [...ANNOUNCEMENT_HEADINGS, ["Symbols"], ["Largest", "typical move"]];
  const sampleDescription = `${formatCount(sample.size, "current symbol")}${sample.query ? ` found by the search “${sample.query}”` : ""}`;
  const scope =
    sample.size > MAX_SAMPLE_SYMBOLS
      ? `${MAX_SAMPLE_SYMBOLS} of the ${sampleDescription}; search the board to choose them`
      : `the ${sampleDescription}`;
  patchChildren(
    getElement("announcements"),
    createElement(
      "section",
      {},
      createElement("h2", {}, "Announcements ahead"),
      placeholder ? createNote(placeholder) : createTable(headings, announcements.map(createRow)),
      createNote(`A typical move is one standard deviation, not annualised. Sizes are the median of ${scope}.`),
    ),
  );
}
