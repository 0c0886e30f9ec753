// The alerts page, and its summary on the symbols page.
import { store } from "./api.js";
import { createNameLink } from "./columns.js";
import { createMutedText, createNote, createTable } from "./components.js";
import { createElement, getElement, patchChildren } from "./dom.js";
import { createBadge } from "./feed_state.js";
import { formatAge, formatDayAndTime, formatInteger, formatNameList } from "./format.js";

const SEVERITY_LABELS = { critical: "Critical", warning: "Warning", info: "Notice" };
const DELIVERY_LABELS = { due: "sending", sent: "sent" };
const NO_ALERTS_MESSAGE = "No alert is active.";

const createSeverityBadge = (alert) => createBadge(alert.severity, SEVERITY_LABELS[alert.severity]);

export function createAlertSummary(maxCount) {
  const { active } = store.alerts;
  const createRow = (alert) => ({
    key: alert.id,
    cells: [
      createElement(
        "span",
        { class: `indicator ${alert.severity}` },
        createNameLink(alert.subject, alert.name),
        createMutedText(alert.title),
      ),
      createMutedText(formatAge(alert.since, store.now)),
    ],
  });
  return active.length ? createTable(null, active.slice(0, maxCount).map(createRow)) : createNote(NO_ALERTS_MESSAGE);
}

function createAlertList(alerts, hasWebhook) {
  const createItem = (alert) =>
    createElement(
      "li",
      { "data-key": alert.id },
      createSeverityBadge(alert),
      createElement(
        "p",
        {},
        createNameLink(alert.subject, alert.name),
        " ",
        alert.title,
        createElement("small", {}, alert.reading),
      ),
      createElement(
        "small",
        {},
        alert.ended
          ? `${formatDayAndTime(alert.since)} to ${formatDayAndTime(alert.ended)}`
          : `Since ${formatDayAndTime(alert.since)}`,
        hasWebhook && `, ${DELIVERY_LABELS[alert.stage] ?? "not sent: an old bar"}`,
      ),
    );
  return createElement("ul", { class: "alert-list" }, alerts.map(createItem));
}

function createRuleItem({ name, subject, names: ruleNames, field, test: condition, for_minutes, ...rule }) {
  const scope = ruleNames.includes("*") ? `any ${subject}` : formatNameList(ruleNames);
  const description = `${field} of ${scope} is ${condition}${for_minutes ? ` for ${for_minutes} minutes` : ""}`;
  return createElement(
    "li",
    {},
    createSeverityBadge(rule),
    createElement("p", {}, rule.title, createElement("small", {}, description)),
    createElement("small", {}, name),
  );
}

export function renderAlerts() {
  const { count, active, ended, rules, has_webhook } = store.alerts;
  const createSection = (title, ...content) =>
    createElement("section", { "data-key": title }, createElement("h2", {}, title), ...content);
  patchChildren(
    getElement("alerts"),
    createSection(
      "Active alerts",
      count ? createAlertList(active, has_webhook) : createNote(NO_ALERTS_MESSAGE),
      count > active.length && createNote(`And ${formatInteger(count - active.length)} more.`),
    ),
    ended.length > 0 && createSection("Ended in the last day", createAlertList(ended, has_webhook)),
    createSection(
      "Rules",
      createElement("ul", { class: "alert-list" }, rules.map(createRuleItem)),
      createNote(
        has_webhook
          ? "Each alert is posted to the webhook once. "
          : "Alerts go to no webhook, so they show only here. ",
        "Rules and the webhook are set under [alerts] in volstream.toml.",
      ),
    ),
  );
}
