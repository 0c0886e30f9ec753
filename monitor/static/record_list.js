// A searchable, filterable and sortable list of symbols or books.
import { requestRender, store } from "./api.js";
import { createElement, patchChildren } from "./dom.js";
import { formatCount, formatInteger, formatNameList } from "./format.js";
import { buildPageLink, getQueryParameter, setQueryParameters } from "./url_state.js";
import { VirtualTable } from "./virtual_table.js";

// The row order is frozen for this long after the pointer moves, so that a click hits the intended row.
const ORDER_FREEZE_MS = 1500;

const compareValues = (a, b) => (a > b) - (a < b);

function sortRows(rows, { column, ascending }) {
  return rows
    .map((row) => ({ row, group: column.getSortGroup?.(row) ?? 0, value: column.getSortValue(row) }))
    .sort(
      (a, b) =>
        a.group - b.group ||
        (a.value == null) - (b.value == null) ||
        compareValues(a.value, b.value) * (ascending ? 1 : -1) ||
        compareValues(a.row.name, b.row.name),
    )
    .map(({ row }) => row);
}

/**
 * `recordKind` is "symbol" or "book", and `prefix` namespaces the list's query parameters. A filter has a `label`, a
 * `description` and `matchesRow(row)`. Rows sort by a column's `getSortGroup`, then by its `getSortValue`.
 */
export class RecordList {
  #view = {};
  #orderFrozenUntil = 0;

  constructor(
    section,
    { recordKind, prefix = "", columns, filters, defaultSortColumn, getRowClass, createEmptyMessage },
  ) {
    Object.assign(this, { recordKind, prefix, columns, filters, defaultSortColumn, createEmptyMessage });
    this.chips = createElement("div", { class: "filters", role: "group", "aria-label": "Show only" });
    const placeholder = `Search ${recordKind}s`;
    this.searchInput = createElement("input", {
      type: "search",
      placeholder,
      "aria-label": placeholder,
      autocapitalize: "off",
      spellcheck: false,
    });
    this.notes = createElement("div", { class: "notes", role: "status" });
    this.emptyMessage = createElement("div", { class: "empty" });
    const table = createElement("table", { class: "grid", "aria-label": `${recordKind}s` });
    section.append(
      createElement("div", { class: "toolbar" }, this.chips, this.searchInput),
      this.notes,
      createElement("div", { class: "table-container" }, table),
      this.emptyMessage,
    );
    this.grid = new VirtualTable(table, columns, getRowClass);
    this.#addEventListeners(section, table);
  }

  render(rows) {
    const [query, filterName, sortText] = ["search", "only", "sort"].map((key) => getQueryParameter(this.prefix + key));
    const parameterKey = JSON.stringify([query, filterName, sortText]);
    const isOutdated = store.version !== this.#view.version && performance.now() > this.#orderFrozenUntil;
    if (parameterKey !== this.#view.parameterKey || isOutdated) {
      this.#view = {
        rows,
        parameterKey,
        version: store.version,
        ...this.#buildView(rows, query, filterName, sortText),
      };
    }
    if (this.searchInput.value !== query) this.searchInput.value = query;
    this.#renderFilterChips();
    patchChildren(this.notes, store.loaded && rows.size > 0 && this.#createNotes());
    patchChildren(this.emptyMessage, store.loaded && !rows.size && this.createEmptyMessage());
    this.grid.render(
      this.#view.sortedRows.flatMap((row) => rows.get(row.name) ?? []),
      this.#view.sort,
    );
  }

  #buildView(rows, query, filterName, sortText) {
    const column = this.columns.find(({ name, getSortValue }) => getSortValue && name === sortText.replace(/^-/, ""));
    const sort = column
      ? { column, ascending: !sortText.startsWith("-") }
      : { column: this.columns.find(({ name }) => name === this.defaultSortColumn), ascending: false };
    const { matchedRows, terms, unmatchedTerms } = searchRows(rows, query);
    const filter = Object.hasOwn(this.filters, filterName) ? filterName : "";
    const sortedRows = sortRows(filter ? matchedRows.filter(this.filters[filter].matchesRow) : matchedRows, sort);
    const counts = Object.values(this.filters).map(({ matchesRow }) => matchedRows.filter(matchesRow).length);
    return { sort, matchedRows, terms, unmatchedTerms, filter, sortedRows, counts };
  }

  #renderFilterChips() {
    const { matchedRows, filter, counts } = this.#view;
    const createChip = (value, { label, description }, count) =>
      createElement(
        "button",
        {
          class: `chip ${value || "all"} ${count ? "has-matches" : ""}`,
          value,
          "data-key": value,
          title: description,
          "aria-pressed": value === filter,
        },
        label,
        createElement("b", {}, formatInteger(count)),
      );
    const filterChips = Object.entries(this.filters).map(
      ([value, definition], index) =>
        (!definition.isHiddenWhenEmpty || counts[index] > 0 || value === filter) &&
        createChip(value, definition, counts[index]),
    );
    patchChildren(this.chips, createChip("", { label: "All" }, matchedRows.length), filterChips);
  }

  #createNotes() {
    const { matchedRows, sortedRows, terms, unmatchedTerms, filter } = this.#view;
    const hiddenCount = matchedRows.length - sortedRows.length;
    return [
      unmatchedTerms.length > 0 &&
        createElement("p", {}, `No ${this.recordKind} matches ${formatNameList(unmatchedTerms)}.`),
      hiddenCount > 0 &&
        createElement(
          "p",
          {},
          `The filter “${this.filters[filter].label}” hides ${formatCount(hiddenCount, terms.length ? `matching ${this.recordKind}` : this.recordKind)}.`,
          createElement("button", { class: "link", value: "" }, "Show all"),
        ),
    ];
  }

  #setParameter(key, value) {
    setQueryParameters({ [this.prefix + key]: value });
    requestRender();
  }

  #addEventListeners(section, table) {
    const addButtonListener = (element, handler) =>
      element.addEventListener(
        "click",
        ({ target }) => target.closest("button") && handler(target.closest("button").value),
      );
    for (const element of [this.chips, this.notes]) {
      addButtonListener(element, (value) => this.#setParameter("only", value === this.#view.filter ? "" : value));
    }
    addButtonListener(table.tHead, (name) => {
      const { column, ascending } = this.#view.sort;
      this.#setParameter("sort", (name === column.name ? !ascending : name === "name") ? name : `-${name}`);
    });
    this.grid.body.addEventListener(
      "pointermove",
      () => (this.#orderFrozenUntil = performance.now() + ORDER_FREEZE_MS),
    );
    this.grid.body.addEventListener(
      "click",
      ({ target }) => target.closest("a") || target.closest("tr")?.querySelector("a").click(),
    );
    this.searchInput.addEventListener("input", () => this.#setParameter("search", this.searchInput.value));
    this.searchInput.addEventListener("keydown", ({ key }) => {
      const { rows, terms, sortedRows } = this.#view;
      const row = key === "Enter" && terms?.length === 1 && (findRowByName(rows, terms[0]) ?? sortedRows[0]);
      if (row) location.hash = buildPageLink(this.recordKind, row.name);
    });
    addEventListener("keydown", (event) => {
      if (event.key !== "/" || event.target === this.searchInput || section.hidden) return;
      event.preventDefault();
      this.searchInput.focus();
    });
  }
}

// The rows of well-known indexes list their vendor aliases in `spellings`.
const getLowercaseNames = (row) => [row.name, ...(row.spellings ?? [])].map((name) => name.toLowerCase());

/** Find the row whose name or alias is `text`, ignoring case. `rows` is a map keyed by name. */
export function findRowByName(rows, text) {
  const lowercaseTerm = text.trim().toLowerCase();
  return rows.get(text) ?? [...rows.values()].find((row) => getLowercaseNames(row).includes(lowercaseTerm));
}

/**
 * Return the rows that match the query `text`, its `terms`, and the terms that match no row.
 *
 * Commas and semicolons separate terms, as do spaces that are not part of a name. Several terms form a watch list, in
 * which a term with an exact match selects only that row.
 */
export function searchRows(rows, text) {
  const allRows = [...rows.values()];
  const parts = text
    .split(/[,;]/)
    .map((part) => part.trim())
    .filter(Boolean);
  if (!parts.length) return { matchedRows: allRows, terms: [], unmatchedTerms: [] };
  const namesByRow = allRows.map(getLowercaseNames);
  const filterRows = (predicate, term) =>
    allRows.filter((_, index) => predicate(namesByRow[index], term.toLowerCase()));
  const findExactMatches = (term) => filterRows((names, lowercaseTerm) => names.includes(lowercaseTerm), term);
  const findPartialMatches = (term) =>
    filterRows((names, lowercaseTerm) => names[0].includes(lowercaseTerm) || names.includes(lowercaseTerm), term);
  const terms = parts.flatMap((part) => (findPartialMatches(part).length ? part : part.split(/\s+/)));
  const matches = terms.map((term) => {
    const exactMatches = terms.length > 1 ? findExactMatches(term) : [];
    return exactMatches.length ? exactMatches : findPartialMatches(term);
  });
  return {
    matchedRows: [...new Set(matches.flat())],
    terms,
    unmatchedTerms: terms.filter((_, index) => !matches[index].length),
  };
}
