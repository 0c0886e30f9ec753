// URL state: the fragment holds the current page, and the query string holds the search, sort and filter.

export const buildPageLink = (page, name) => `#${new URLSearchParams({ [page]: name })}`;

/** Return the current page, and the name of its symbol or book, from the URL fragment. */
export function parseRoute() {
  const [[page, name] = []] = new URLSearchParams(location.hash.slice(1));
  return { page, name };
}

export const getQueryParameter = (key) => new URLSearchParams(location.search).get(key) ?? "";

export function setQueryParameters(parameters) {
  const url = new URL(location);
  for (const [key, value] of Object.entries(parameters)) {
    if (value) url.searchParams.set(key, value);
    else url.searchParams.delete(key);
  }
  history.replaceState(null, "", url);
}
