// Figures as text. Each gives undefined for a figure that is missing.
const MOMENT = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" };
const given = (format) => (value) => (value == null ? undefined : format(value));

export const count = given((value) => Math.round(value).toLocaleString("en-US"));
export const compact = given((value) =>
  value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 }));
export const rounded = given((value) => value.toLocaleString("en-US", { maximumSignificantDigits: 3 }));
export const precise = given((value) => value.toPrecision(4));
export const share = given((value) => `${Math.round(100 * value)}%`);
export const moment = given((seconds) =>
  new Date(1000 * seconds).toLocaleString("en-GB", MOMENT));

export const bytes = given((value) => {
  const power = Math.min(4, Math.max(1, Math.floor(Math.log2(value || 1) / 10)));
  return `${(value / 1024 ** power).toFixed(1)} ${"KMGT"[power - 1]}iB`;
});

export const duration = given((seconds) => {
  const [size, unit] = [[86400, "days"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${rounded(seconds / size)} ${unit}`;
});

export const days = given((value) => duration(86400 * value));

// The engine's messages begin in lower case. One that begins with a key stays as it is.
export const sentence = (text) =>
  text.replace(/^warning: /, "").replace(/^[a-z](?=[a-z]* )/, (first) => first.toUpperCase());

// As the config takes it: 128K is 131,072.
export const length = (tokens) =>
  tokens % 2 ** 20 === 0 ? `${tokens / 2 ** 20}M` : tokens % 1024 === 0 ? `${tokens / 1024}K` : `${tokens}`;
