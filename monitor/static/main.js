// Entry point: renders the page that the URL selects after each update, navigation or resize.
import { renderAlerts } from "./alerts.js";
import { renderAnnouncements } from "./announcements.js";
import { store, subscribeToUpdates } from "./api.js";
import { renderBookList } from "./book_list.js";
import { renderBook } from "./book_page.js";
import { getElement } from "./dom.js";
import { renderHeader, toggleTheme } from "./header.js";
import { renderSymbolList } from "./symbol_list.js";
import { renderSymbol } from "./symbol_page.js";
import { parseRoute } from "./url_state.js";

// Each page renders into the element whose id is its key.
const PAGE_RENDERERS = new Map(
  Object.entries({
    board: renderSymbolList,
    symbol: renderSymbol,
    books: renderBookList,
    book: renderBook,
    announcements: renderAnnouncements,
    alerts: renderAlerts,
  }),
);
const scroller = getElement("scroller");
// Scroll position and focus by URL fragment, restored on back navigation.
const savedViewStates = new Map();
let renderedHash = location.hash;

function renderApp() {
  const { page: requestedPage, name } = parseRoute();
  const page = PAGE_RENDERERS.has(requestedPage) ? requestedPage : "board";
  const hasNavigated = renderedHash !== location.hash;
  if (hasNavigated) savedViewStates.set(renderedHash, { top: scroller.scrollTop, focus: document.activeElement });
  renderedHash = location.hash;
  for (const pageId of PAGE_RENDERERS.keys()) getElement(pageId).hidden = pageId !== page;
  document.title = `${store.alerts.count ? `(${store.alerts.count}) ` : ""}${name ? `${name} · ` : ""}volstream`;
  renderHeader(page);
  PAGE_RENDERERS.get(page)(name);
  if (!hasNavigated) return;
  const { top = 0, focus } = savedViewStates.get(renderedHash) ?? {};
  scroller.scrollTop = top;
  if (focus?.matches("main a")) focus.focus({ preventScroll: true });
}

getElement("theme").addEventListener("click", toggleTheme);
for (const event of ["popstate", "resize", "render"]) addEventListener(event, renderApp);
// The brand element resizes when the font size changes.
new ResizeObserver(() => requestAnimationFrame(renderApp)).observe(document.querySelector(".brand"));
subscribeToUpdates(renderApp);
