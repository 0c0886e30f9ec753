// Shared layout of the symbol and book pages: a heading, and details that are refetched for each new record.
import { buildApiUrl, createCachedFetcher, store } from "./api.js";
import { createElement, patchChildren } from "./dom.js";
import { createBadge, createStatusBadges } from "./feed_state.js";
import { formatAge, formatDateAndTime } from "./format.js";
import { findRowByName } from "./record_list.js";

function formatFreshness({ time, valid_until, calendar }) {
  const bar = `Bar of ${formatDateAndTime(time)}, ${formatAge(time, store.now)} ago.`;
  return `${bar} Valid until ${formatDateAndTime(valid_until)}.${calendar ? ` Calendar ${calendar}.` : ""}`;
}

/**
 * Return a function that renders the detail page of a named symbol or book. The output depends only on the row and the
 * latest response for that name, so no content of the previous page remains.
 */
export function createDetailRenderer(page, { recordKind, rows, backLink, formatHeadline, renderDetails }) {
  const [heading, details, figures] = [".heading", ".details", ".figures"].map((selector) =>
    page.querySelector(selector),
  );
  const fetchLatest = createCachedFetcher();
  let lastRender = {};

  return (requestedName) => {
    const row = findRowByName(rows, requestedName);
    const isReadable = row && row.condition !== "unreadable";
    const { data, error } = isReadable ? fetchLatest(buildApiUrl(recordKind, recordKind, [row.name]), row) : {};
    const createMessage = (kind, text) =>
      text && createElement("p", { class: `message ${kind}`, role: "status" }, text);
    page.className = error ? "outdated" : (row?.condition ?? "");
    patchChildren(
      heading,
      createElement("a", { href: backLink, class: "back" }, `All ${recordKind}s`),
      createElement("h1", {}, row?.name ?? requestedName),
      data && createElement("span", { class: "headline" }, formatHeadline(data.latest)),
      error ? createBadge("stale", "Not updating") : row && createStatusBadges(row),
      data && createElement("span", { class: "freshness" }, formatFreshness(data.latest)),
      createMessage("stale", !row && store.loaded && `There is no record for this ${recordKind}.`),
      createMessage("stale", row?.cause && `Its record cannot be read: ${row.cause}`),
      createMessage("stale", error && `This page is not up to date: ${error}. Trying again.`),
      data?.notes.map((text) => createMessage("halted", text)),
    );
    details.hidden = !data;
    const size = `${details.clientWidth} ${getComputedStyle(page).fontSize}`;
    if (data && (data !== lastRender.data || size !== lastRender.size)) renderDetails(data, figures);
    lastRender = { data, size };
  };
}
