// Formatters for numbers, times and durations. A null value is shown as a dash.

const NULL_TEXT = "–";
const makeNullSafe =
  (format) =>
  (value, ...rest) =>
    value == null ? NULL_TEXT : format(value, ...rest);
const createTimeFormatter = (options) => {
  const format = new Intl.DateTimeFormat(undefined, { hourCycle: "h23", ...options });
  return makeNullSafe((time) => format.format(new Date(time)));
};
const createNumberFormatter = (options) => makeNullSafe(new Intl.NumberFormat("en-US", options).format);
const formatLargePrice = createNumberFormatter({ minimumFractionDigits: 2, maximumFractionDigits: 2 });
const formatSmallPrice = createNumberFormatter({ minimumSignificantDigits: 5, maximumSignificantDigits: 5 });
const DAY = { month: "short", day: "numeric" };
const HOURS_AND_MINUTES = { hour: "2-digit", minute: "2-digit" };

/** Wrap `format` to prefix a sign, unless the value rounds to zero. */
export const makeSigned = (format) =>
  makeNullSafe((value, ...rest) => {
    const magnitude = format(Math.abs(value), ...rest);
    return /[1-9]/.test(magnitude) ? (value > 0 ? "+" : "−") + magnitude : magnitude;
  });

export const formatFixed = makeNullSafe((value, digits) => value.toFixed(digits));
export const formatInteger = createNumberFormatter({ maximumFractionDigits: 0 });
export const formatPercent = makeNullSafe((value, digits = 1) => `${(value * 100).toFixed(digits)}%`.replace("-", "−"));
export const formatLoss = (value) => formatPercent(value, 2);
export const formatLogReturn = makeNullSafe((logReturn) => makeSigned(formatLoss)(Math.expm1(logReturn)));
export const formatRatio = makeNullSafe((value) => `${value.toFixed(2)}×`);
export const formatPrice = (value) => (value >= 20 ? formatLargePrice(value) : formatSmallPrice(value));
export const toStandardDeviation = (variance) => (variance == null ? null : Math.sqrt(variance));
export const formatStandardDeviation = (variance) => formatPercent(toStandardDeviation(variance), 2);
export const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
export const formatIdentifier = (code) => code.replaceAll("_", " ");

/** Join the first `maxCount` names, followed by the number omitted. */
export const formatNameList = (names, maxCount = 5) =>
  names.slice(0, maxCount).join(", ") +
  (names.length > maxCount ? ` and ${formatInteger(names.length - maxCount)} more` : "");

export const formatTimeOfDay = createTimeFormatter(HOURS_AND_MINUTES);
export const formatDay = createTimeFormatter(DAY);
export const formatUtcDate = createTimeFormatter({ year: "numeric", ...DAY, timeZone: "UTC" });
export const formatDayAndTime = createTimeFormatter({ ...DAY, ...HOURS_AND_MINUTES });
export const formatWeekdayAndTime = createTimeFormatter({ weekday: "short", ...DAY, ...HOURS_AND_MINUTES });
export const formatDateAndTime = createTimeFormatter({ year: "numeric", ...DAY, ...HOURS_AND_MINUTES });
export const formatClock = createTimeFormatter({
  weekday: "short",
  ...HOURS_AND_MINUTES,
  second: "2-digit",
  timeZoneName: "short",
});

export const formatDuration = makeNullSafe((seconds) => {
  const units = [
    ["y", 365 * 86400],
    ["d", 86400],
    ["h", 3600],
    ["m", 60],
  ];
  const [unit, unitSeconds] = units.find(([, unitSeconds]) => seconds >= 2 * unitSeconds) ?? ["s", 1];
  return `${Math.max(Math.floor(seconds / unitSeconds), 0)}${unit}`;
});

export const formatAge = makeNullSafe((time, now) => formatDuration((now - Date.parse(time)) / 1000));
export const formatTimeUntil = (time, now) => `in ${formatDuration((Date.parse(time) - now) / 1000)}`;
