// The header of every page: tabs, connection status, banners and the theme switch.
import { store } from "./api.js";
import { createElement, getElement, patchChildren } from "./dom.js";
import { createBadge } from "./feed_state.js";
import { formatClock, formatInteger, formatNameList } from "./format.js";

const TAB_BY_PAGE = { symbol: "board", book: "books" };

function buildBanners() {
  const frozenNotice = store.loaded ? "The numbers below are frozen. " : "";
  if (store.isDisconnected) return [["lost", "Connection lost", `${frozenNotice}The monitor is not answering.`]];
  if (store.failure) return [["lost", "Connection lost", `${frozenNotice}Cause: ${store.failure}`]];
  const symbols = [...store.symbols.values()];
  const filterByFeedState = (rows, condition) => rows.filter((row) => row.condition === condition);
  const isEverySymbolInState = (condition) => symbols.length > 0 && symbols.every((row) => row.condition === condition);
  const replayCount = filterByFeedState(symbols, "replay").length;
  const unreadableRows = filterByFeedState([...symbols, ...store.books.values()], "unreadable");
  return [
    store.simulated && ["simulated", "Simulated market", "These are not real prices, and the clock runs fast."],
    replayCount > 0 && [
      "replay",
      "Replay",
      `Old bars are arriving for ${formatInteger(replayCount)} of ${formatInteger(symbols.length)} symbols.`,
    ],
    isEverySymbolInState("stale") && ["stale", "Everything is stale", "No symbol’s next record has come in time."],
    isEverySymbolInState("closed") && ["closed", "Market closed", "These forecasts hold until trading resumes."],
    unreadableRows.length > 0 && [
      "stale",
      `Cannot read ${formatNameList(unreadableRows.map((row) => row.name))}`,
      unreadableRows[0].cause,
    ],
    ...store.warnings.map((warning) => ["halted", "Warning", warning]),
  ].filter(Boolean);
}

export function renderHeader(page) {
  for (const tab of getElement("tabs").children) {
    tab.ariaCurrent = tab.dataset.page === (TAB_BY_PAGE[page] ?? page) ? "page" : null;
  }
  if (!store.now && !store.isDisconnected) return;
  const isDisconnected = Boolean(store.isDisconnected || store.failure);
  const { count, active } = store.alerts;
  document.body.classList.toggle("frozen", isDisconnected || store.isPaused);
  patchChildren(
    getElement("alert-count"),
    count > 0 && createElement("b", { class: `count ${active[0].severity}` }, formatInteger(count)),
  );
  patchChildren(
    getElement("connection"),
    isDisconnected ? createBadge("stale", "Disconnected") : createBadge("live", "Connected"),
  );
  patchChildren(getElement("source"), store.source);
  patchChildren(getElement("clock"), store.now && formatClock(store.now));
  const createBanner = ([kind, title, text]) =>
    createElement("p", { class: `banner ${kind}` }, createElement("strong", {}, title), " ", text);
  patchChildren(getElement("banners"), buildBanners().map(createBanner));
}

const rootStyle = document.documentElement.style;

/** Call `callback` with `localStorage`. If storage is blocked, the theme lasts only until the page is closed. */
function tryWithStorage(callback) {
  try {
    callback(localStorage);
  } catch {}
}

export function toggleTheme() {
  const currentScheme =
    rootStyle.colorScheme || (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  rootStyle.colorScheme = currentScheme === "dark" ? "light" : "dark";
  tryWithStorage((storage) => (storage.theme = rootStyle.colorScheme));
}

tryWithStorage((storage) => (rootStyle.colorScheme = storage.theme ?? ""));
