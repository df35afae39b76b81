"use strict";
// Axes, smoothing and numbers as text. Nothing here touches the page.

const FEWEST_SMOOTHED = 20;

function extent(values) {
  let low = Infinity, high = -Infinity;
  for (const value of values) [low, high] = [Math.min(low, value), Math.max(high, value)];
  return [low, high];
}

function spansDecades(values, factor) {
  const [low, high] = extent(values);
  return low > 0 && high > factor * low;
}

function numberText(value, digits = 4) {
  if (value === null) return "not finite";
  const rounded = Number(value.toPrecision(digits)), size = Math.abs(rounded);
  return size && (size < 1e-4 || size >= 1e6) ? rounded.toExponential().replace("+", "") : String(rounded);
}

function stepText(step) {
  return step >= 1e6 ? `${step / 1e6}M` : step >= 1e4 ? `${step / 1e3}k` : String(step);
}

// Round numbers between the bounds.
function roundNumbers(low, high, most, smallestGap = 0) {
  const rough = Math.max((high - low) / most, smallestGap), unit = 10 ** Math.floor(Math.log10(rough));
  const gap = [1, 2, 5, 10].map(factor => factor * unit).find(each => each >= rough), first = Math.ceil(low / gap);
  const count = Math.min(Math.floor(high / gap + 1e-9) - first + 1, most + 1) || 0;
  return Array.from({length: count}, (_, n) => Number(((first + n) * gap).toPrecision(12)));
}

function logTicks(low, high, most) {
  if (high - low < 1) return roundNumbers(10 ** low, 10 ** high, most).filter(value => value > 0);
  if (high - low > most / 2.5) return roundNumbers(low, high, most, 1).map(power => 10 ** power);
  return roundNumbers(low - 1, high, 2 * most, 1)
    .flatMap(power => [1, 2, 5].map(factor => factor * 10 ** power))
    .filter(value => Math.log10(value) >= low && Math.log10(value) <= high);
}

// An axis that holds `values`, and each list of `others` that stays near: a run that blew up must not flatten the rest.
function scale(values, from, to, {isLog = false, others = [], margin = 0.04, most = 7, smallestGap = 0} = {}) {
  const warp = isLog ? Math.log10 : Number, warped = list => list.map(warp).filter(Number.isFinite);
  const main = warped(values), rest = others.map(warped);
  let [low, high] = extent(main.length ? main : rest.flat().length ? rest.flat() : [0]);
  const reach = 1.5 * (high - low) || Infinity;
  [low, high] = extent([low, high, ...rest.filter(list => list.every(value => value >= low - reach && value <= high + reach)).flat()]);
  const room = high - low > 1e-9 * Math.abs(high) ? margin * (high - low) : Math.abs(high) / 10 || 1;
  [low, high] = [low - room, high + room];
  return {
    takes: value => value !== null && Number.isFinite(warp(value)),
    place: value => from + (to - from) * Math.max(-100, Math.min(100, (warp(value) - low) / (high - low))),
    ticks: isLog ? logTicks(low, high, most) : roundNumbers(low, high, most, smallestGap),
    text: value => numberText(value, 6),
  };
}

// A moving average without a pull towards its first value. A curve of few points would only be made to lag.
function smoothed(points, weight) {
  if (!weight || points.length < FEWEST_SMOOTHED) return points;
  let sum = 0, total = 0;
  return points.map(([step, value]) => {
    if (value === null) return [step, null];
    [sum, total] = [weight * sum + value, weight * total + 1];
    return [step, sum / total];
  });
}

function nearest(items, distance) {
  return items.reduce((best, item) => (distance(item) < distance(best) ? item : best), items[0]);
}

function isNumeral(text) {
  return /^-?\d+(\.\d+)?(e[-+]?\d+)?$/.test(text) && Number.isFinite(Number(text));
}

function compareTexts(a, b) {
  return isNumeral(a) && isNumeral(b) ? a - b : isNumeral(b) - isNumeral(a) || a.localeCompare(b, "en", {numeric: true});
}

