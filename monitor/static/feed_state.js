// Feed states (the `condition` of a row), their badges, and the thresholds for unusual activity.
import { store } from "./api.js";
import { createElement } from "./dom.js";
import { formatAge, formatDuration, formatIdentifier } from "./format.js";

export const UNUSUAL_MOVE_RATIO = 1.5;
export const UNUSUAL_GAP_RATIO = 2.5;
export const UNUSUAL_PERCENTILE = 0.99;

// In ascending order of severity.
export const FEED_STATES = {
  live: { label: "Live", description: "Records are arriving on time" },
  closed: { label: "Closed", description: "The market is closed, and no record is due" },
  replay: { label: "Replay", description: "Old bars are arriving: this is not the market now" },
  halted: { label: "Halted", description: "The feed is alive, but nothing trades" },
  stale: { label: "Stale", description: "The next record is overdue: do not rely on these numbers" },
  unreadable: { label: "Unreadable", description: "The latest record cannot be read" },
};
const FEED_STATE_ORDER = Object.keys(FEED_STATES);
const STATUS_ORDER = ["ok", "warming", "degraded"];

export const getSeverityRank = (row) =>
  FEED_STATE_ORDER.indexOf(row.condition) * STATUS_ORDER.length + Math.max(STATUS_ORDER.indexOf(row.status), 0);
export const isInSession = (row) => ["live", "halted", "replay"].includes(row.condition);
export const isUnusual = (row) =>
  isInSession(row) &&
  (row.vs_expected >= UNUSUAL_MOVE_RATIO ||
    row.gap_vs_expected >= UNUSUAL_GAP_RATIO ||
    row.vol_1d_percentile > UNUSUAL_PERCENTILE ||
    row.jumps_today > 0);

export const createBadge = (kind, text, title) => createElement("span", { class: `pill ${kind}`, title }, text);

/** Create the badge for the feed state of `row`, followed by its quality issue if the status is not "ok". */
export function createStatusBadges(row) {
  const { label, description } = FEED_STATES[row.condition];
  const text = row.condition === "live" && row.delay > 0 ? `Delayed ${formatDuration(row.delay)}` : label;
  const qualityIssue = { warming: "warming", degraded: row.detail ?? row.reason ?? "degraded" }[row.status];
  const haltDuration = row.condition === "halted" && row.last_trade && ` ${formatAge(row.last_trade, store.now)}`;
  return createElement(
    "span",
    { class: "badges" },
    createBadge(row.condition, text, description),
    qualityIssue &&
      createElement("span", { class: `quality-issue ${row.status}` }, formatIdentifier(qualityIssue), haltDuration),
  );
}
