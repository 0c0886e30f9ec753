// The client of the monitor's server: the update stream, the store that it fills, and JSON requests.

/** The latest server state and the connection status. `version` increases when any row changes. */
export const store = {
  symbols: new Map(),
  books: new Map(),
  alerts: { active: [], ended: [], rules: [], count: 0 },
  warnings: [],
  version: 0,
  now: null,
  loaded: false,
  isDisconnected: false,
  isPaused: false,
};

const MESSAGE_TIMEOUT_MS = 5000;

/** Update `store` from the server-sent events, and call `onChange` after each message or disconnection. */
export function subscribeToUpdates(onChange) {
  let eventSource, watchdogTimer;

  function handleDisconnect() {
    store.isDisconnected = true;
    onChange();
  }

  function resetWatchdog() {
    clearTimeout(watchdogTimer);
    watchdogTimer = setTimeout(() => (handleDisconnect(), openStream()), MESSAGE_TIMEOUT_MS);
  }

  function mergeRows(rowsByName, { rows, complete }) {
    if (complete) rowsByName.clear();
    for (const row of rows) rowsByName.set(row.name, row);
    if (complete || rows.length) store.version += 1;
  }

  function handleMessage({ data }) {
    const { symbols, books, now, ...metadata } = JSON.parse(data);
    mergeRows(store.symbols, symbols);
    mergeRows(store.books, books);
    Object.assign(store, metadata, { now: Date.parse(now), isDisconnected: false, isPaused: false });
    resetWatchdog();
    onChange();
  }

  // Browsers allow six connections per server, so a hidden tab closes its connection.
  function openStream() {
    eventSource?.close();
    clearTimeout(watchdogTimer);
    if (document.hidden) {
      store.isPaused = true;
      return onChange();
    }
    eventSource = Object.assign(new EventSource("api/updates"), {
      onmessage: handleMessage,
      onerror: handleDisconnect,
    });
    resetWatchdog();
  }

  document.addEventListener("visibilitychange", openStream);
  openStream();
}

const TIMEOUT_MS = 5000;
const SLOW_RESPONSE_MS = 2000;
const REFETCH_DELAY_MS = { succeeded: 200, failed: 1000 };

export const buildApiUrl = (path, key, values) =>
  `api/${path}?${new URLSearchParams(values.map((value) => [key, value]))}`;

/** Fetch `url` as JSON. Reject on an HTTP error status or after `TIMEOUT_MS`. */
export async function fetchJson(url) {
  const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

export const requestRender = () => dispatchEvent(new Event("render"));

/**
 * Return a function that gives the cached response for `url`, and refetches it whenever `version` changes.
 *
 * That function returns `{ data, error }`. `error` is set while the last request has failed or the current one is slow.
 */
export function createCachedFetcher() {
  let cacheEntry = {};

  async function refreshEntry(entry, version) {
    entry.requestStartTime = performance.now();
    try {
      Object.assign(entry, { data: await fetchJson(entry.url), version, failure: null });
    } catch (error) {
      entry.failure = error.name === "Error" ? error.message : "the monitor did not answer";
    }
    entry.requestStartTime = null;
    setTimeout(
      () => ((entry.isBusy = false), requestRender()),
      entry.failure ? REFETCH_DELAY_MS.failed : REFETCH_DELAY_MS.succeeded,
    );
    requestRender();
  }

  return (url, version) => {
    if (url !== cacheEntry.url) cacheEntry = { url };
    if (version !== cacheEntry.version && !cacheEntry.isBusy) {
      cacheEntry.isBusy = true;
      refreshEntry(cacheEntry, version);
    }
    const isSlow =
      cacheEntry.requestStartTime != null && performance.now() - cacheEntry.requestStartTime > SLOW_RESPONSE_MS;
    return { data: cacheEntry.data, error: cacheEntry.failure ?? (isSlow ? "the monitor has not answered yet" : null) };
  };
}
